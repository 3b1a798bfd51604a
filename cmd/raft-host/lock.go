package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
)

func lockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lock NAME -- COMMAND...",
		Short: "Run a command while holding a lock",
		Long: `Wait for a lock, run a command while keeping the lock alive, and release it.

The command gets FENCING_TOKEN, which is higher for each holder, and FENCING_KEY,
the key whose version that is. If the lock is lost, the command gets SIGTERM, and
SIGKILL a tenth of --ttl later. Otherwise the exit status is the command's.`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 || cmd.ArgsLenAtDash() != 1 {
				return cmdline.Usagef("give the lock's name, then --, and then the command")
			}
			return nil
		},
	}
	ttl := cmd.Flags().Duration("ttl", 10*time.Second, "how long the lock outlasts a holder that has died")
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		if *ttl < 100*time.Millisecond {
			return cmdline.Usagef("--ttl must be at least 100ms")
		}
		child := exec.Command(args[1], args[2:]...)
		if child.Err != nil {
			return child.Err
		}
		lease, err := s.Lock(ctx, args[0], *ttl)
		if err != nil {
			return aboutKey(args[0], err)
		}
		child.Stdin, child.Stdout, child.Stderr, child.WaitDelay = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr(), time.Second
		child.Env = append(os.Environ(), fmt.Sprint("FENCING_TOKEN=", lease.Token()), "FENCING_KEY="+string(lease.Key()))
		err = runHolding(ctx, child, lease.Context(), *ttl/10)
		if lease.Context().Err() != nil {
			return aboutKey(args[0], fmt.Errorf("the lock was lost, and the command stopped: %w", context.Cause(lease.Context())))
		}
		if failure := lease.Release(context.WithoutCancel(ctx)); failure != nil {
			fmt.Fprintf(cmd.ErrOrStderr(), "raft-host: the lock was not released, and will expire: %v\n", failure)
		}
		if exit, ok := errors.AsType[*exec.ExitError](err); ok {
			status := exit.ExitCode()
			if wait, ok := exit.Sys().(syscall.WaitStatus); ok && wait.Signaled() {
				status = 128 + int(wait.Signal()) // as a shell reports it
			}
			return cmdline.StatusError{Err: fmt.Errorf("%s: %w", args[1], err), Status: status}
		}
		return err
	})
}

// runHolding asks a command to stop when ctx or held ends, and makes it once held has ended for grace.
func runHolding(ctx context.Context, child *exec.Cmd, held context.Context, grace time.Duration) error { //nolint:revive // it has two contexts
	// The kernel stops the command when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signal := supervise(child)
	if err := child.Start(); err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- child.Wait() }()
	for interrupted := ctx.Done(); ; interrupted = nil {
		select {
		case err := <-ended:
			return err
		case <-interrupted:
			signal(syscall.SIGTERM)
		case <-held.Done():
			signal(syscall.SIGTERM)
			defer signal(syscall.SIGKILL) // for what the command has started
			defer time.AfterFunc(grace, func() { signal(syscall.SIGKILL) }).Stop()
			return <-ended
		}
	}
}
