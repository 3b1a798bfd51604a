// Command raft-host runs and operates a sharded, replicated key-value store.
// Run "raft-host help" for its commands.
package main

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/internal/client/cmdline"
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
	root := cmdline.Family("raft-host", "A sharded, replicated key-value store on many Raft groups")
	root.Long = root.Short + `.

Every flag has an environment variable: --key-file is RAFT_HOST_KEY_FILE.
The exit status is 0 when done, 1 when failed and 2 for wrong usage.`
	root.Version = buildVersion().Version
	add := func(id, title string, members ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: id, Title: title})
		for _, cmd := range members {
			cmd.GroupID = id
			root.AddCommand(cmd)
		}
	}
	add(groupRunning, "Running:", devCommand(), cmdline.KeygenCommand(), serveCommand())
	add(groupData, "Data:",
		putCommand(), getCommand(), delCommand(), incrCommand(), expireCommand(), txnCommand(), scanCommand(), countCommand(),
		watchCommand(), lockCommand(), exportCommand(), importCommand())
	add(groupOperating, "Operating:", recoverCommand(), benchCommand())
	for _, cmd := range commands.All() {
		cmd.GroupID = groupOperating
		switch cmd.Name() {
		case "backup", "restore":
			cmd.GroupID = groupData
		case "trace":
			addStoreTraces(cmd)
		}
		root.AddCommand(cmd)
	}
	root.AddCommand(versionCommand())
	return root
}

// run carries out a command line and returns its exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRoot()
	root.SetArgs(protectNegatives(args))
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	var process *hostProcess
	status := cmdline.Execute(ctx, root, func(cmd *cobra.Command) error {
		if _, ok := cmd.Annotations[runsHosts]; ok {
			process = prepareForHosts(cmd)
		}
		return applySettings(cmd)
	})
	if process != nil {
		process.close()
	}
	return status
}
