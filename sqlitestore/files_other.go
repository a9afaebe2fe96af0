//go:build !unix

package sqlitestore

import "io/fs"

// copyOwner has nothing to do where a new file takes its rights from its folder.
func copyOwner(string, fs.FileInfo) {}
