package commands

import (
	"context"
	"fmt"
	"io"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/insight"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func whyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why",
		Short: "Say why requests were slow in the last minutes",
		Long: `Say why requests were slow in the last minutes.

Every host keeps its slow requests for ten minutes, so this needs no collector and
no sampling. The causes come worst first, each with the host at fault, what to do,
and a trace to open.`,
		Args: cobra.NoArgs,
	}
	asJSON := cmdline.JSONFlag(cmd)
	since := cmd.Flags().String("since", insight.WhySince, "how far to look back: a length of `TIME`, or a time as in RFC 3339")
	over := cmd.Flags().Duration("over", 0, "leave out the requests that were quicker than this; by default hosts keep those of 25ms or more")
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		if _, err := insight.ParseSince(*since, time.Now()); err != nil {
			return cmdline.Usagef("--since: %v", err)
		}
		if *over < 0 {
			return cmdline.Usagef("--over cannot be negative")
		}
		query := url.Values{"since": {*since}, "over": {over.String()}}
		report, err := fetchFromUpgraded[explain.Report](ctx, o, insight.WhyPath+"?"+query.Encode())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return cmdline.PrintJSON(cmd, report)
		}
		printWhy(cmd.OutOrStdout(), &report, o.program)
		return nil
	})
}

// fetchFromUpgraded is fetch for a route that the first release lacks.
func fetchFromUpgraded[T any](ctx context.Context, o operator, path string) (result T, err error) {
	seen, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	if err != nil {
		return result, err
	}
	known, addr := o.hostsWithLevels(ctx, seen)
	if known.GetLevel() == 0 {
		return result, fmt.Errorf("every host that answers runs the first release, which keeps no records of slow requests: see '%s upgrade status'", o.program)
	}
	if addr != "" {
		if o.pool, err = remote.NewPool([]string{addr}, o.client.Token, o.client.TLS); err != nil {
			return result, err
		}
		defer o.pool.Close()
	}
	return fetch[T](ctx, o, path)
}

func printWhy(out io.Writer, r *explain.Report, program string) {
	fmt.Fprintln(out, cmdline.Printable(r.Summary))
	for i, f := range r.Findings {
		fmt.Fprintf(out, "\n%2d. %s\n    %s\n    Last at %s.", i+1, cmdline.Printable(f.Text), cmdline.Printable(f.Advice), f.Last.Local().Format(time.TimeOnly))
		if f.Trace != "" {
			fmt.Fprintf(out, " To see the slowest: %s trace show %s", program, cmdline.Printable(f.Trace))
		}
		fmt.Fprintln(out)
	}
	if len(r.Notes) > 0 {
		fmt.Fprintln(out)
	}
	for _, note := range r.Notes {
		fmt.Fprintln(out, cmdline.Printable(note))
	}
}
