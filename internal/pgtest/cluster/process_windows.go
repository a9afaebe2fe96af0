package cluster

import (
	"os/exec"
	"syscall"
)

// account is always the current user: on Windows, PostgreSQL's programs give up
// an administrator's rights themselves.
type account struct{}

func serverAccount() (account, error) { return account{}, nil }

func (account) own(string) error { return nil }

// attributes gives the child a process group of its own, so that the guard
// survives Ctrl+C.
func (account) attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

func guardCommand() *exec.Cmd {
	return exec.Command("powershell", "-NoProfile", "-Command",
		"[Console]::In.ReadToEnd(); & $env:PG_CTL stop --mode=immediate; Remove-Item -Recurse -Force -LiteralPath $env:CLUSTER_DIR")
}
