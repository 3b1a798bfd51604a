// Command raft-host runs and operates a sharded, replicated key-value store.
// Run "raft-host help" for its commands.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// After the first signal a second one ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// The headings under which help lists commands.
const (
	groupRunning   = "running"
	groupData      = "data"
	groupOperating = "operating"
)

func newRoot() *cobra.Command {
	root := family("raft-host", "A sharded, replicated key-value store on many Raft groups")
	root.Long = root.Short + `.

Every flag has an environment variable: --key-file is RAFT_HOST_KEY_FILE.
The exit status is 0 when done, 1 when failed and 2 for wrong usage.`
	root.Version = buildVersion().Version
	root.SilenceErrors, root.SilenceUsage = true, true
	add := func(id, title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: id, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = id
			root.AddCommand(cmd)
		}
	}
	add(groupRunning, "Running:", devCommand(), keygenCommand(), serveCommand())
	add(groupData, "Data:",
		putCommand(), getCommand(), delCommand(), incrCommand(), expireCommand(), scanCommand(), countCommand(),
		exportCommand(), importCommand(), backupCommand(), restoreCommand())
	add(groupOperating, "Operating:",
		statusCommand(), shardCommand(), hostCommand(), balanceCommand(), replicasCommand(),
		upgradeCommand(), verifyCommand(), recoverCommand(), traceCommand(), topCommand(), benchCommand())
	root.AddCommand(versionCommand())
	return root
}

// family returns a command that only holds others.
func family(name, short string, members ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2}
	cmd.AddCommand(members...)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			fmt.Fprintln(cmd.ErrOrStderr(), cmd.UsageString())
			return usagef("a command is needed")
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return usagef("unknown command %q; did you mean %q?", args[0], near[0])
		}
		return usagef("unknown command %q", args[0])
	}
	return cmd
}

// A usageError is a mistake in the command line that a command itself found.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A statusError is a failure with an exit status of its own.
type statusError struct {
	error
	status int
}

// run carries out a command line and returns its exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRoot()
	root.SetArgs(protectNegatives(args))
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Whatever fails before a command starts is a mistake in its use.
	started := false
	var process *hostProcess
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if _, ok := cmd.Annotations[runsHosts]; ok {
			process = prepareForHosts(cmd)
			stderr = process.stderr
		}
		err := cmp.Or(applySettings(cmd), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if process != nil {
		defer process.close()
	}
	if err == nil {
		return 0
	}
	if _, usage := errors.AsType[usageError](err); usage || !started {
		fmt.Fprintf(stderr, "raft-host: %v (see '%s --help')\n", err, cmd.CommandPath())
		return exitUsage
	}
	fmt.Fprintln(stderr, "raft-host:", err)
	if chosen, ok := errors.AsType[statusError](err); ok {
		return chosen.status
	}
	return exitFailed
}
