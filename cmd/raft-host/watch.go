package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

func watchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch [PREFIX]",
		Short: "Print the changes of keys as they commit",
		Long: `Print the changes of keys as they commit, one JSON object a line, until interrupted.

The first line has the type "ready". The others are "put", "delete", "expire" or
"flush". Each has a cursor, from which --from goes on with no gap and no repeat.
The watch moves to another host when its own fails, and gives up if none can
serve it for --timeout.`,
		Args: cobra.MaximumNArgs(1),
	}
	var request ops.WatchRequest
	flags := cmd.Flags()
	flags.BoolVar(&request.Initial, "initial", false, "list the present keys first, each as a put")
	flags.StringVar(&request.After, "from", "", "go on after the line that had this `CURSOR`")
	flags.BoolVar(&request.Exact, "exact", false, "watch just the key PREFIX")
	flags.BoolVar(&request.KeysOnly, "keys-only", false, "leave out the values")
	flags.BoolVar(&request.Progress, "progress", false, `also print "progress" when only the cursor moves, and "synced" after --initial`)
	cmdline.NotFromEnvironment(cmd, "from", "exact")
	cmdline.JSONFlag(cmd) // it prints nothing else
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		request.Key, request.After = []byte(strings.Join(args, "")), strings.TrimSpace(request.After)
		if flags.Changed("from") && request.After == "" { // as from an unset variable, and it would skip changes
			return cmdline.Usagef("--from is empty; to watch from now on, leave it out")
		}
		err := printWatch(ctx, cmd, s, request)
		if ctx.Err() != nil && errors.Is(err, context.Canceled) {
			return nil
		} else if errors.Is(err, feed.ErrCursorLost) {
			return errors.Join(err, errors.New("start again with --initial"))
		}
		return err
	})
}

func printWatch(ctx context.Context, cmd *cobra.Command, s *client.Client, request ops.WatchRequest) error {
	w, err := s.Watch(ctx, request)
	if err != nil {
		return err
	}
	defer w.Close()
	lines := cmdline.JSONLines(cmd.OutOrStdout())
	if err := lines.Encode(apiconv.WatchLine{Type: "ready", Cursor: w.Cursor()}); err != nil {
		return err
	}
	for e, err := range w.Events(ctx) {
		if err == nil && (e.Type != ops.EventSynced || request.Progress) {
			err = lines.Encode(apiconv.NewWatchLine(&e, request.KeysOnly, w.Cursor()))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
