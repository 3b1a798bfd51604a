package commands

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/units"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

const (
	tracePoll = 50 * time.Millisecond
	barCells  = 32
)

func traceCommand() *cobra.Command {
	show := &cobra.Command{Use: "show TRACE-ID", Short: "Show a recent trace, named by 'why', a log, an exemplar or a traceparent", Args: cobra.ExactArgs(1)}
	asJSON := cmdline.JSONFlag(show)
	withOperator(show, func(ctx context.Context, o operator, args []string) error {
		id, err := trace.TraceIDFromHex(strings.ToLower(args[0]))
		if err != nil {
			return cmdline.Usagef("a trace's ID is 32 hexadecimal digits")
		}
		get := fetch[insight.Waterfall]
		if explain.IsSlowTrace(id) {
			get = fetchFromUpgraded
		}
		w, err := get(ctx, o, insight.TracePath+id.String())
		if err != nil {
			return err
		}
		return printWaterfall(show, w, *asJSON)
	})
	return cmdline.Family("trace", "Print the waterfall of a request across hosts", show)
}

func fetch[T any](ctx context.Context, o operator, path string) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	return remote.GetJSON[T](ctx, o.pool, path)
}

// A Connection is how to reach a cluster, as a command's flags gave it.
type Connection struct {
	// Endpoints are the addresses of any of the hosts.
	Endpoints []string
	// Token is the bearer token, if any.
	Token string
	// TLS is nil unless a flag asked for TLS.
	TLS *tls.Config
	// Timeout is how long to keep trying a request.
	Timeout time.Duration
}

// Traced makes cmd send requests of the application's own under a new trace, and
// print their waterfall across the hosts. The send function passes the span context
// of ctx on, as a traceparent header, and returns how many requests it made. Op is
// their kind: "write" or "read".
func Traced(cmd *cobra.Command, op string, send func(ctx context.Context, to Connection, args []string) (requests int, err error)) *cobra.Command {
	asJSON := cmdline.JSONFlag(cmd)
	wait := cmd.Flags().Duration("wait", 2*time.Second, "how long to wait for the slower replicas' spans")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		caller := trace.SpanContextConfig{TraceFlags: trace.FlagsSampled}
		_, _ = rand.Read(caller.TraceID[:]) // it never fails
		_, _ = rand.Read(caller.SpanID[:])
		to := Connection{o.client.Endpoints, o.client.Token, o.client.TLS, o.timeout}
		requests, failure := send(trace.ContextWithSpanContext(ctx, trace.NewSpanContext(caller)), to, args)
		w, err := awaitTrace(ctx, o, insight.TracePath+caller.TraceID.String(), op, requests, *wait)
		if failure != nil && len(w.Rows) == 0 {
			return failure
		}
		if err == nil {
			err = printWaterfall(cmd, w, *asJSON)
		}
		return errors.Join(failure, err)
	})
}

// awaitTrace asks until a trace has all its requests and followers and has stopped growing.
func awaitTrace(ctx context.Context, o operator, path, op string, requests int, wait time.Duration) (w insight.Waterfall, err error) {
	for deadline := time.Now().Add(wait); ; {
		if !backoff.Sleep(ctx, tracePoll) {
			return w, ctx.Err()
		}
		before, missing := len(w.Rows), requests
		if w, err = fetch[insight.Waterfall](ctx, o, path); err != nil {
			return w, err
		}
		for _, r := range w.Rows {
			if r.Depth == 0 && r.Name == op {
				missing--
			}
		}
		if missing <= 0 && len(w.Awaited) == 0 && len(w.Rows) == before || time.Now().After(deadline) {
			return w, nil
		}
	}
}

func printWaterfall(cmd *cobra.Command, w insight.Waterfall, asJSON bool) error {
	if len(w.Rows) == 0 {
		return fmt.Errorf("no host has spans of trace %s: it is too old, or the hosts' OTEL_* variables keep it from being traced", w.Trace)
	}
	if asJSON {
		return cmdline.PrintJSON(cmd, w)
	}
	return drawWaterfall(cmd.OutOrStdout(), w)
}

func drawWaterfall(out io.Writer, w insight.Waterfall) error {
	fmt.Fprintf(out, "trace %s: %s; * marks the critical path\n\n", w.Trace, units.Duration(w.Latency))
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "  SPAN\tHOST\t%8s\t0%*s\n", "TIME", barCells-1, units.Duration(w.Extent))
	cell := func(d time.Duration) int { return int(float64(d)/float64(max(w.Extent, 1))*barCells + .5) }
	for _, r := range w.Rows {
		mark, ink, name := " ", "░", strings.Repeat("  ", r.Depth)+cmdline.Printable(r.Name)
		if r.Critical {
			mark, ink = "*", "█"
		}
		if r.Peer != "" {
			name += " → " + cmdline.Printable(r.Peer)
		}
		from := min(cell(r.Offset), barCells-1)
		bar := strings.Repeat(ink, max(0, cell(r.Offset+r.Duration)-from))
		if bar == "" {
			bar = "▏"
		}
		bar = strings.Repeat(" ", from) + bar
		if r.Note != "" {
			bar = fmt.Sprintf("%-*s  %s", barCells, bar, cmdline.Printable(r.Note))
		}
		fmt.Fprintf(table, "%s %s\t%s\t%8s\t%s\n", mark, name, cmdline.Printable(r.Host), units.Duration(r.Duration), bar)
	}
	fmt.Fprintln(table)
	for _, finding := range w.Findings {
		fmt.Fprintln(table, cmdline.Printable(finding))
	}
	return table.Flush()
}
