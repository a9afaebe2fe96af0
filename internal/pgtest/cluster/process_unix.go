//go:build unix

package cluster

import (
	"errors"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// account is the user that runs the server. The zero value is the current one.
type account struct{ credential *syscall.Credential }

// serverAccount picks "nobody" for root, whom PostgreSQL refuses.
func serverAccount() (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return account{}, err
	}
	uid, uidErr := strconv.ParseInt(nobody.Uid, 10, 64)
	gid, gidErr := strconv.ParseInt(nobody.Gid, 10, 64)
	return account{&syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, errors.Join(uidErr, gidErr)
}

func (a account) own(path string) error {
	if a.credential == nil {
		return nil
	}
	return os.Chown(path, int(a.credential.Uid), int(a.credential.Gid))
}

// attributes gives the child a process group of its own, so that the guard
// survives a signal to ours.
func (a account) attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Credential: a.credential, Setpgid: true}
}

// guardCommand tries twice, since a process that is killed during a start leaves
// initdb writing, or a server that has yet to record its pid.
func guardCommand() *exec.Cmd {
	return exec.Command("/bin/sh", "-c", `
		read -r _
		clean() { "$PG_CTL" stop --mode=immediate; rm -rf "$CLUSTER_DIR"; }
		clean || { sleep 1; clean; }`)
}
