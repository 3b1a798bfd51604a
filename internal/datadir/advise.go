package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
)

// Advise adds the next step to an error that a disk gave.
func Advise(err error) error {
	if _, ofFile := errors.AsType[*fs.PathError](err); !ofFile && !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	var next string
	switch {
	case errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT):
		next = "the disk is full: make room, deleting nothing in the data directory, and try again"
	case errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE):
		next = "raise the limit on open files (ulimit -n, or LimitNOFILE in a unit), and try again"
	case errors.Is(err, syscall.EFBIG):
		next = "lift the limit on the size of files (ulimit -f, or LimitFSIZE in a unit), and try again"
	case errors.Is(err, syscall.EROFS):
		next = "check the disk, mount it for writing, and try again"
	case errors.Is(err, syscall.EIO):
		next = "the disk is failing: replace it, and join the cluster as a new host"
	case errors.Is(err, fs.ErrPermission):
		next = "give it to the user who runs the host"
	case errors.Is(err, syscall.ENOTDIR):
		next = "check the path"
	default:
		return err
	}
	return fmt.Errorf("%w; %s", err, next)
}
