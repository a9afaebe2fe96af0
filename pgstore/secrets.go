package pgstore

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"regexp"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A slip in a connection string can put the password in any field: the host, the
// role, the database or the name of a setting. pgx and the server both quote those
// fields. So no error of the store's repeats what either said about a connection
// string or a login; the cause is put in fixed words instead.

const escapeAdvice = "in a URL's password, write @ / ? # % and space as %40 %2F %3F %23 %25 and %20, and elsewhere put it in single quotes"

var (
	urlScheme   = regexp.MustCompile(`(?i)^\s*postgres(ql)?://`)
	settingName = regexp.MustCompile(`\b(ssl(mode|certmode|rootcert|cert|key|password)|port|connect_timeout|target_session_attrs|service|` +
		`channel_binding|require_auth|(min|max)_protocol_version|default_query_exec_mode|(statement|description)_cache_capacity|` +
		`pool_(max_conns|min_conns|min_idle_conns|max_conn_lifetime|max_conn_lifetime_jitter|max_conn_idle_time|health_check_period|ping_timeout)|TLS)\b`)
)

// parseAddress reads a connection string in any form that pgx accepts.
func parseAddress(address string) (*pgxpool.Config, error) {
	// A URL that was read from a file often ends in a newline.
	if scheme := urlScheme.FindString(address); scheme != "" {
		address = strings.TrimSpace(strings.ToLower(scheme) + address[len(scheme):])
	}
	cfg, err := pgxpool.ParseConfig(address)
	// Connecting would send such a name, with part of a password, out to be resolved.
	if err == nil && !hasMisreadHost(&cfg.ConnConfig.Config) {
		return cfg, nil
	}
	cause := "it is malformed"
	if refusal, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		bare := *refusal
		bare.ConnString = ""
		if name := settingName.FindString(bare.Error()); name == "TLS" {
			cause = "its sslmode is not valid, or a certificate or key that it names cannot be read"
		} else if name != "" {
			cause = "its " + name + " is not valid"
		}
	}
	return nil, badAddress("cannot parse the connection string: " + cause + "; " + escapeAdvice)
}

// badAddress is the refusal of a connection string. It matches [fs.ErrInvalid].
type badAddress string

func (e badAddress) Error() string      { return string(e) }
func (badAddress) Is(target error) bool { return target == fs.ErrInvalid }

func hasMisreadHost(cfg *pgconn.Config) bool {
	for _, host := range hostsOf(cfg) {
		if network, _ := pgconn.NetworkAddress(host.name, host.port); network != "unix" && strings.ContainsAny(host.name, "@=;& ") {
			return true
		}
	}
	return false
}

// connectError hides the text of a failure to connect. It has no Unwrap, since error
// reporters print every link of a chain, but errors.Is and errors.As see through it.
type connectError struct{ cause *pgconn.ConnectError }

func hideConnectError(err error) error {
	if _, hidden := errors.AsType[connectError](err); hidden {
		return err
	}
	if cause, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		return connectError{cause}
	}
	return err
}

func (e connectError) Is(target error) bool {
	return target == fs.ErrInvalid && e.misread() || errors.Is(e.cause, target)
}

// misread reports whether a / in a URL's password made the rest of it the database's name.
func (e connectError) misread() bool { return strings.Contains(e.cause.Config.Database, "@") }

func (e connectError) As(target any) bool { return errors.As(e.cause, target) }

func (e connectError) Error() string {
	text := "failed to connect: " + whyNotConnected(e.cause)
	if e.misread() {
		text += "; " + escapeAdvice
	}
	return text
}

var loginRefusals = map[string]string{
	"08P01": "the server or pooler refused the login, the database or one of the connection's parameters",
	"22023": "one of the connection's parameters has a value that the server does not accept",
	"28000": "the role does not exist, or pg_hba.conf does not let it in",
	"28P01": "the password is wrong",
	"3D000": "the database does not exist",
	"42501": "the role may not connect to the database",
	"42704": "the server does not know one of the connection's parameters",
	"53300": "the server has too many connections",
	"57P03": "the server is starting or stopping",
}

func whyNotConnected(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		why, known := loginRefusals[refusal.Code]
		if !known {
			why = "the server refused, and its log says why"
		}
		return why + " (SQLSTATE " + refusal.Code + ")"
	}
	if errors.Is(err, pgconn.ErrStandbyConnection) || errors.Is(err, pgconn.ErrReadOnlyConnection) {
		return "no host that answered takes writes; to read from a standby, set target_session_attrs=any"
	}
	if errors.Is(err, pgconn.ErrPrimaryConnection) || errors.Is(err, pgconn.ErrReadWriteConnection) {
		return "no host that answered fits target_session_attrs"
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "the server's certificate could not be verified"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if errors.Is(err, context.Canceled) {
		return context.Canceled.Error()
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "the host's name could not be resolved"
	}
	if errors.Is(err, context.DeadlineExceeded) || pgconn.Timeout(err) {
		return "the server did not answer in time"
	}
	return "the handshake failed; check the port and sslmode"
}
