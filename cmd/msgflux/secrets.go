package main

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

// In a malformed connection string a password can land in any field, so masking
// one cannot be relied on. The command instead never repeats such a string or the
// driver's words about it, and names the cause in words of its own.

var mayHoldSecret = regexp.MustCompile(`(?is)://|:.*@|(pass\w*|pwd)\s*=`)

// withoutSecrets hides, in an error's text, any argument that looks like a
// connection string: one that was typed where a command or an id belongs.
func withoutSecrets(text string, args []string) string {
	for _, arg := range args {
		// The flag package repeats a flag's name and its value apart.
		name, value, _ := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		for _, part := range []string{arg, name, value} {
			if mayHoldSecret.MatchString(part) || part == name && strings.Contains(part, ":") && mayHoldSecret.MatchString(arg) {
				text = strings.NewReplacer(strconv.Quote(part), "[hidden]", part, "[hidden]").Replace(text)
			}
		}
	}
	return text
}

var settingName = regexp.MustCompile(`\b(sslmode|sslcertmode|sslrootcert|sslcert|sslkey|port|connect_timeout|target_session_attrs|service|default_query_exec_mode|pool_max_conns|pool_min_conns)\b`)

// parseFailure says what is wrong with a connection string that pgx refused.
func parseFailure(err error) string {
	const advice = "; in a URL's password, write @ / ? # % and space as %40 %2F %3F %23 %25 and %20"
	if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		cause := *parseErr
		cause.ConnString = ""
		if name := settingName.FindString(cause.Error()); name != "" {
			return "its " + name + " is not valid" + advice
		}
	}
	return "it is malformed" + advice
}

// connectFailure says why no connection was made.
func connectFailure(err error) string {
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		cause := map[string]string{
			"28P01": "the password is wrong",
			"28000": "the role does not exist, or pg_hba.conf does not let it in",
			"3D000": "the database does not exist",
			"42501": "the role may not connect to the database",
			"42704": "the server does not know one of the connection's parameters",
			"53300": "the server has too many connections",
			"57P03": "the server is starting or stopping",
		}[server.Code]
		if cause == "" {
			cause = "the server refused; its log says why"
		}
		return cause + " (SQLSTATE " + server.Code + ")"
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "the host's name could not be resolved"
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "the server's certificate could not be verified"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if errors.Is(err, context.DeadlineExceeded) || pgconn.Timeout(err) {
		return "the server did not answer in time"
	}
	return "the handshake failed; check the port and sslmode"
}
