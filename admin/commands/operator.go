package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/client"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

// An operator calls the cluster's API, with retries.
type operator struct {
	pool    *remote.Pool
	timeout time.Duration
	// timeoutGiven makes the timeout also bound work that is long by nature.
	timeoutGiven bool
	// client is for a command that also reads or writes data.
	client client.Config
	// program is what the user types before a command, for advice.
	program string
}

// withOperator makes cmd run a function that shows or changes the cluster.
func withOperator(cmd *cobra.Command, run func(ctx context.Context, o operator, args []string) error) *cobra.Command {
	f := cmdline.AddClusterFlags(cmd)
	// An application's own root command knows nothing of the variables.
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error { return cmdline.ApplyEnvironment(cmd) }
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := f.Config()
		if err != nil {
			return err
		}
		pool, err := remote.NewPool(cfg.Endpoints, cfg.Token, cfg.TLS)
		if err != nil {
			return cmdline.UsageError{Err: err}
		}
		defer pool.Close()
		return run(cmd.Context(), operator{pool, cfg.Timeout, cmd.Flags().Changed("timeout"), cfg, cmd.Root().DisplayName()}, args)
	}
	return cmd
}

type clusterAPI = rafthostv1connect.ClusterServiceClient

// ask makes one call, such as clusterAPI.ListHosts, within the timeout.
func ask[Req, Res any](ctx context.Context, o operator, method func(clusterAPI, context.Context, *Req) (*Res, error), req *Req) (*Res, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	return askWithTimeout(ctx, o, 0, method, req)
}

// askWithTimeout is ask with no limit but ctx, and with attemptTimeout, unless zero,
// as the time that one host is given.
func askWithTimeout[Req, Res any](ctx context.Context, o operator, attemptTimeout time.Duration, method func(clusterAPI, context.Context, *Req) (*Res, error), req *Req) (*Res, error) {
	return remote.Call(ctx, o.pool, cmp.Or(attemptTimeout, remote.FirstAttempt), func(ctx context.Context, c *connect.Client) (*Res, error) {
		return method(rafthostv1connect.NewClusterServiceClient(c), ctx, req)
	})
}

type applicationAPI = rafthostv1connect.ApplicationServiceClient

// reach finds a host that serves, within the timeout.
func (o operator) reach(ctx context.Context) (addr string, err error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	return remote.Reach(ctx, o.pool, func(ctx context.Context, c *connect.Client) error {
		_, err := rafthostv1connect.NewClusterServiceClient(c).ListHosts(ctx, &rafthostv1.ListHostsRequest{})
		return err
	})
}

// once makes a call that is not repeated, at a host that serves.
func (o operator) once(ctx context.Context, call func(applicationAPI) error) error {
	addr, err := o.reach(ctx)
	if err != nil {
		return err
	}
	err = call(rafthostv1connect.NewApplicationServiceClient(o.pool.Client(addr)))
	if _, local := errors.AsType[*fs.PathError](err); err == nil || local {
		return err
	} else if connect.CodeOf(err) == connect.CodeUnimplemented {
		return fmt.Errorf("%s runs a release without this command: upgrade every host, and run '%s upgrade finish'", addr, o.program)
	}
	return apiconv.FromConnect(addr, err)
}

// change is once for a call that changes something, and so may have done so if no answer comes.
func (o operator) change(ctx context.Context, call func(applicationAPI) error) error {
	unanswered := false
	err := o.once(ctx, func(api applicationAPI) error {
		err := call(api)
		answer, ok := errors.AsType[*connect.Error](err)
		unanswered = err != nil && (!ok || len(answer.Details()) == 0)
		return err
	})
	if failure, ok := errors.AsType[apiconv.RemoteError](err); ok && unanswered && failure.Temporary() {
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}

// isStore reports whether the hosts run the key-value store, and not an application of their own.
func isStore(hosts *rafthostv1.ListHostsResponse) bool {
	return hosts.GetProgram() == "" || hosts.GetProgram() == "raft-host"
}

// longWork bounds a copy or a hash, whose length depends on the data, only
// when the user named a timeout.
func (o operator) longWork(ctx context.Context) (context.Context, context.CancelFunc) {
	if o.timeoutGiven {
		return context.WithTimeout(ctx, o.timeout)
	}
	return context.WithCancel(ctx)
}
