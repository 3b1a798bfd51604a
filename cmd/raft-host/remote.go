package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/base/textfile"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// clusterFlags are the flags of every command that talks to a cluster.
type clusterFlags struct {
	endpoints        []string
	timeout          time.Duration
	token, tokenFile string
	tls              bool
	caFile           string
}

func addClusterFlags(cmd *cobra.Command) *clusterFlags {
	f := new(clusterFlags)
	flags := cmd.Flags()
	flags.StringSliceVar(&f.endpoints, "endpoints", []string{remote.DefaultEndpoint}, "API addresses of any of the hosts, as `HOST:PORT,...`")
	flags.DurationVar(&f.timeout, "timeout", 10*time.Second, "how long to keep trying a request")
	flags.StringVar(&f.token, "token", "", "bearer token; other users can read flags, so prefer RAFT_HOST_TOKEN or --token-file")
	flags.StringVar(&f.tokenFile, "token-file", "", "`FILE` that holds the bearer token, in place of --token")
	flags.BoolVar(&f.tls, "tls", false, "use TLS, trusting the system's authorities")
	flags.StringVar(&f.caFile, "ca", "", "use TLS, trusting the certificates in this PEM `FILE`")
	return f
}

func (f *clusterFlags) config() (client.Config, error) {
	cfg := client.Config{Endpoints: f.endpoints, Token: f.token}
	if f.timeout <= 0 {
		return cfg, usagef("--timeout must be positive")
	}
	if f.tokenFile != "" {
		text, err := textfile.Read(f.tokenFile, 4096)
		if err != nil {
			return cfg, err
		}
		cfg.Token = strings.TrimSpace(text)
	}
	if f.tls || f.caFile != "" {
		cfg.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	if f.caFile != "" {
		text, err := textfile.Read(f.caFile, 16<<20)
		if err != nil {
			return cfg, err
		}
		cfg.TLS.RootCAs = x509.NewCertPool()
		if !cfg.TLS.RootCAs.AppendCertsFromPEM([]byte(text)) {
			return cfg, fmt.Errorf("%s holds no PEM certificate", f.caFile)
		}
	}
	return cfg, nil
}

// withStore makes cmd run a function that reads or writes data.
func withStore(cmd *cobra.Command, run func(ctx context.Context, c *client.Client, args []string) error) *cobra.Command {
	f := addClusterFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := f.config()
		if err != nil {
			return err
		}
		cfg.Timeout = f.timeout
		c, err := client.New(cfg)
		if err != nil {
			return usageError{err}
		}
		defer c.Close()
		return run(cmd.Context(), c, args)
	}
	return cmd
}

// An operator calls the cluster's API, with retries.
type operator struct {
	pool    *remote.Pool
	timeout time.Duration
	// timeoutGiven makes the timeout also bound work that is long by nature.
	timeoutGiven bool
	// client is for a command that also reads or writes data.
	client client.Config
}

// withOperator makes cmd run a function that shows or changes the cluster.
func withOperator(cmd *cobra.Command, run func(ctx context.Context, o operator, args []string) error) *cobra.Command {
	f := addClusterFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := f.config()
		if err != nil {
			return err
		}
		pool, err := remote.NewPool(cfg.Endpoints, cfg.Token, cfg.TLS)
		if err != nil {
			return usageError{err}
		}
		defer pool.Close()
		cfg.Timeout = f.timeout
		return run(cmd.Context(), operator{pool, f.timeout, cmd.Flags().Changed("timeout"), cfg}, args)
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

// longWork bounds a copy or a hash, whose length depends on the data, only
// when the user named a timeout.
func (o operator) longWork(ctx context.Context) (context.Context, context.CancelFunc) {
	if o.timeoutGiven {
		return context.WithTimeout(ctx, o.timeout)
	}
	return context.WithCancel(ctx)
}
