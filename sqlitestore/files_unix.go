//go:build unix

package sqlitestore

import (
	"io/fs"
	"os"
	"syscall"
)

// copyOwner gives a file the group and the owner of model, as far as this user may.
func copyOwner(path string, model fs.FileInfo) {
	if stat, ok := model.Sys().(*syscall.Stat_t); ok {
		owner := -1 // only root can give a file away
		if os.Geteuid() == 0 {
			owner = int(stat.Uid)
		}
		_ = os.Lchown(path, owner, int(stat.Gid))
	}
}
