package backup

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

// applicationName is the one file in the folder of an application's backup.
const applicationName = "application.backup"

// An Application is a backup of a whole application that has been read and found whole.
type Application struct {
	*archive.Summary
	Path  string
	Bytes int64
}

// WriteApplication makes a backup in a folder that is new or empty. The source calls restart
// before each attempt. The file gets its name only once it is synced and has been read back.
func WriteApplication(dir string, source func(restart func() (io.Writer, error)) error) (*Application, error) {
	if err := claim(dir); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, applicationName)
	partial := path + ".partial"
	out, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	err = source(func() (io.Writer, error) { return io.NewOffsetWriter(out, 0), out.Truncate(0) })
	var a *Application
	if err = errors.Join(err, out.Sync(), out.Close()); err == nil {
		a, err = CheckApplication(partial)
	}
	if err == nil {
		a.Path, err = path, os.Rename(partial, path)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("no backup was made: %w", err), os.Remove(partial))
	}
	return a, vfs.OS.SyncDir(dir)
}

// FindApplication returns the file of an application's backup, given its folder or the
// file itself. It reports false for anything else, such as a backup of the store.
func FindApplication(path string) (file string, found bool) {
	for _, file := range []string{path, filepath.Join(path, applicationName)} {
		if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() {
			return file, true
		}
	}
	return "", false
}

// CheckApplication reads the whole file of an application's backup.
func CheckApplication(path string) (*Application, error) {
	in, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = in.Close() }() // it was only read
	summary, err := archive.Check(in)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	size, err := in.Seek(0, io.SeekCurrent)
	return &Application{summary, path, size}, err
}
