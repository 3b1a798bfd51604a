package harness

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
)

// releaseCommit is the first release, of level 1.
const releaseCommit = "2561a026db4e1d5ecdf7afefd427dd9b191b52ca"

// Release returns the path of the first release's binary, for [Host.Program]. It
// builds that from the repository's history, once, and keeps it in the user's cache.
// Without the history it skips the test.
func Release(t testing.TB) string {
	t.Helper()
	if out, err := exec.Command("git", "cat-file", "-e", releaseCommit+"^{commit}").CombinedOutput(); err != nil {
		t.Skipf("the git history lacks the release, commit %.7s, so it cannot be built: %v %s", releaseCommit, err, out)
	}
	path, err := buildRelease()
	if err != nil {
		t.Fatalf("building the release: %v", err)
	}
	return path
}

var buildRelease = sync.OnceValues(func() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "raft-host-test")
	path := filepath.Join(cache, fmt.Sprintf("release-%.12s-%s-%s.exe", releaseCommit, runtime.GOOS, runtime.GOARCH))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return "", err
	}
	source, err := os.MkdirTemp(cache, "source-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(source)
	if err := extractRelease(source); err != nil {
		return "", err
	}
	if _, err := outputIn(source, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", "built.exe", mainPackage); err != nil {
		return "", err
	}
	// Another test may be building it too, and must never run half a file.
	return path, os.Rename(filepath.Join(source, "built.exe"), path)
})

func extractRelease(dir string) error {
	root, err := outputIn("", "git", "rev-parse", "--show-toplevel")
	if err != nil {
		return err
	}
	data, err := outputIn(strings.TrimSpace(string(root)), "git", "archive", "--format=zip", releaseCommit)
	if err != nil {
		return err
	}
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		return err
	}
	return os.CopyFS(dir, archive)
}

func outputIn(dir, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w\n%s", name, args[0], err, &stderr)
	}
	return out, nil
}
