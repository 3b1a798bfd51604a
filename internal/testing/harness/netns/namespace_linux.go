package netns

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

const ownNamespace = "/proc/thread-self/ns/net"

// A Namespace is a network namespace. It has no name, so it cannot clash with
// another, and the kernel frees it with its last descriptor and process, however
// the program ends.
type Namespace struct{ file *os.File }

func newNamespace() (*Namespace, error) {
	ns := new(Namespace)
	err := visit(func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) }, func() (err error) {
		ns.file, err = os.Open(ownNamespace)
		return err
	})
	return ns, err
}

// Do runs fn inside the namespace. The sockets and processes that fn makes on its
// own goroutine stay there.
func (ns *Namespace) Do(fn func() error) error {
	return visit(func() error { return enter(ns.file) }, fn)
}

func enter(namespace *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET))
}

// visit moves the calling thread, runs fn, and moves the thread back.
func visit(move, fn func() error) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(ownNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := move(); err != nil {
		return err
	}
	defer func() {
		if stranded := enter(home); stranded != nil {
			runtime.LockOSThread() // no other goroutine may get this thread
			err = errors.Join(err, stranded)
		}
	}()
	return fn()
}

// run runs a program inside the namespace, with a script as its input.
func (ns *Namespace) run(cmd *exec.Cmd, script string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(script), &stdout, &stderr
	if err := ns.Do(cmd.Run); err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd, err, &stderr)
	}
	return stdout.Bytes(), nil
}
