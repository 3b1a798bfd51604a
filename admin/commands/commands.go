// Package commands is the operator's half of the raft-host command, for an application
// to mount in its own binary: status, shard, host, balance and the rest. The commands
// reach the hosts through the routes of package admin.
//
// [Main] is a whole program, which also runs hosts. A program with a command line of its
// own calls [Run], or adds [All] and [Serve] to its cobra root.
package commands

import (
	"context"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
)

// All returns a new set of the commands. Each flag that the command line leaves out
// is taken from its variable: --endpoints from RAFT_HOST_ENDPOINTS.
func All() []*cobra.Command {
	return []*cobra.Command{
		statusCommand(), waitCommand(), shardCommand(), hostCommand(), balanceCommand(), replicasCommand(), upgradeCommand(),
		verifyCommand(), traceCommand(), topCommand(), whyCommand(), backupCommand(), restoreCommand(),
	}
}

// Run carries out one command line, such as "shard list --json", and returns its exit
// status: 0 when done, 1 when failed and 2 for wrong usage. Name is what a user types
// before those arguments, for help and errors.
func Run(ctx context.Context, name string, args []string, stdout, stderr io.Writer) int {
	return execute(ctx, name, "Operate a cluster", All(), args, stdout, stderr)
}

func execute(ctx context.Context, name, short string, members []*cobra.Command, args []string, stdout, stderr io.Writer) int {
	program, _, _ := strings.Cut(name, " ") // cobra would take further words for arguments
	root := cmdline.Family(program, short, members...)
	root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: name}
	root.SetArgs(append([]string{}, args...)) // cobra takes nil to mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)
	return cmdline.Execute(ctx, root, cmdline.ApplyEnvironment)
}
