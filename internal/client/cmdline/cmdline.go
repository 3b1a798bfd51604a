// Package cmdline is what the operator's commands and the store's have in common:
// flags, variables, output and exit statuses.
package cmdline

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
)

// The exit statuses other than success.
const (
	ExitFailed = 1
	ExitUsage  = 2
)

// A UsageError is a mistake in the command line that a command itself found.
type UsageError struct{ Err error }

func (e UsageError) Error() string { return e.Err.Error() }

// Usagef returns a [UsageError].
func Usagef(format string, args ...any) error { return UsageError{fmt.Errorf(format, args...)} }

// A StatusError is a failure with an exit status of its own.
type StatusError struct {
	Err    error
	Status int
}

func (e StatusError) Error() string { return e.Err.Error() }

// Family returns a command that only holds others.
func Family(name, short string, members ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2}
	cmd.AddCommand(members...)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			fmt.Fprintln(cmd.ErrOrStderr(), cmd.UsageString())
			return Usagef("a command is needed")
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return Usagef("unknown command %q; did you mean %q?", args[0], near[0])
		}
		return Usagef("unknown command %q", args[0])
	}
	return cmd
}

// Require marks flags that must be given.
func Require(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		_ = cmd.MarkFlagRequired(name) // it fails only for a flag that was never added
	}
}

// Execute runs root, prints any error and returns the exit status. It calls prepare
// for the chosen command, before that command's flags are checked.
func Execute(ctx context.Context, root *cobra.Command, prepare func(*cobra.Command) error) int {
	root.SilenceErrors, root.SilenceUsage = true, true
	// Whatever fails before a command starts is a mistake in its use.
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := cmp.Or(prepare(cmd), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if _, usage := errors.AsType[UsageError](err); usage || !started {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s: %v (see '%s --help')\n", root.DisplayName(), err, cmd.CommandPath())
		return ExitUsage
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %v\n", root.DisplayName(), err)
	if chosen, ok := errors.AsType[StatusError](err); ok {
		return chosen.Status
	}
	return ExitFailed
}
