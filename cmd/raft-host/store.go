package main

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// withStore makes cmd run a function that reads or writes data.
func withStore(cmd *cobra.Command, run func(ctx context.Context, c *client.Client, args []string) error) *cobra.Command {
	return withStoreConfig(cmd, func(ctx context.Context, c *client.Client, _ client.Config, args []string) error {
		return run(ctx, c, args)
	})
}

// withStoreConfig is withStore for a command that also makes calls of its own.
func withStoreConfig(cmd *cobra.Command, run func(ctx context.Context, c *client.Client, cfg client.Config, args []string) error) *cobra.Command {
	f := cmdline.AddClusterFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := f.Config()
		if err != nil {
			return err
		}
		c, err := client.New(cfg)
		if err != nil {
			return cmdline.UsageError{Err: err}
		}
		defer c.Close()
		return run(cmd.Context(), c, cfg, args)
	}
	return cmd
}

// addStoreTraces adds the store's own requests to the trace command.
func addStoreTraces(trace *cobra.Command) {
	put := &cobra.Command{Use: "put KEY VALUE", Short: "Write a key, and show where the time went", Args: cobra.ExactArgs(2)}
	withTrace(put, "write", func(ctx context.Context, c *client.Client, args []string) (requests int, err error) {
		_, err = c.Put(ctx, []byte(args[0]), []byte(args[1]))
		return 1, err
	})
	get := &cobra.Command{Use: "get KEY...", Short: "Read keys at once, and show where the time went", Args: cobra.MinimumNArgs(1)}
	withTrace(get, "read", func(ctx context.Context, c *client.Client, keys []string) (requests int, err error) {
		var reads errgroup.Group
		for _, key := range keys {
			reads.Go(func() error {
				if _, err := c.Get(ctx, []byte(key)); !errors.Is(err, ops.ErrNotFound) {
					return err
				}
				return nil
			})
		}
		return len(keys), reads.Wait()
	})
	trace.Short = "Run a request traced, and print its waterfall across hosts"
	trace.AddCommand(put, get)
}

func withTrace(cmd *cobra.Command, op string, run func(context.Context, *client.Client, []string) (requests int, err error)) {
	commands.Traced(cmd, op, func(ctx context.Context, to commands.Connection, args []string) (int, error) {
		c, err := client.New(client.Config{Endpoints: to.Endpoints, Token: to.Token, TLS: to.TLS, Timeout: to.Timeout})
		if err != nil {
			return 0, err
		}
		defer c.Close()
		return run(ctx, c, args)
	})
}

// openInput opens the file that a command's one argument names. With none, or "-", that is standard input.
func openInput(cmd *cobra.Command, args []string) (io.ReadCloser, error) {
	if len(args) == 1 && args[0] != "-" {
		return os.Open(args[0])
	}
	return io.NopCloser(cmd.InOrStdin()), nil
}
