package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	tracePoll = 50 * time.Millisecond
	barCells  = 32
)

func traceCommand() *cobra.Command {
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
	show := &cobra.Command{Use: "show TRACE-ID", Short: "Show a recent trace, named in a log, an exemplar or a traceparent", Args: cobra.ExactArgs(1)}
	asJSON := jsonFlag(show)
	withOperator(show, func(ctx context.Context, o operator, args []string) error {
		id, err := trace.TraceIDFromHex(strings.ToLower(args[0]))
		if err != nil {
			return usagef("a trace's ID is 32 hexadecimal digits")
		}
		w, err := fetch[insight.Waterfall](ctx, o, insight.TracePath+id.String())
		if err != nil {
			return err
		}
		return printWaterfall(show, w, *asJSON)
	})
	return family("trace", "Run a request traced, and print its waterfall across hosts", put, get, show)
}

func fetch[T any](ctx context.Context, o operator, path string) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	return remote.GetJSON[T](ctx, o.pool, path)
}

// withTrace makes cmd run requests under a new trace, and print the spans named op.
func withTrace(cmd *cobra.Command, op string, run func(context.Context, *client.Client, []string) (requests int, err error)) {
	asJSON := jsonFlag(cmd)
	wait := cmd.Flags().Duration("wait", 2*time.Second, "how long to wait for the slower replicas' spans")
	withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		c, err := client.New(o.client)
		if err != nil {
			return err
		}
		defer c.Close()
		caller := trace.SpanContextConfig{TraceFlags: trace.FlagsSampled}
		_, _ = rand.Read(caller.TraceID[:]) // it never fails
		_, _ = rand.Read(caller.SpanID[:])
		requests, failure := run(trace.ContextWithSpanContext(ctx, trace.NewSpanContext(caller)), c, args)
		w, err := awaitTrace(ctx, o, insight.TracePath+caller.TraceID.String()+"?only="+op, requests, *wait)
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
func awaitTrace(ctx context.Context, o operator, path string, requests int, wait time.Duration) (w insight.Waterfall, err error) {
	for deadline := time.Now().Add(wait); ; {
		if !backoff.Sleep(ctx, tracePoll) {
			return w, ctx.Err()
		}
		before, missing := len(w.Rows), requests
		if w, err = fetch[insight.Waterfall](ctx, o, path); err != nil {
			return w, err
		}
		for _, r := range w.Rows {
			if r.Depth == 0 {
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
		return printJSON(cmd, w)
	}
	return drawWaterfall(cmd.OutOrStdout(), w)
}

func drawWaterfall(out io.Writer, w insight.Waterfall) error {
	fmt.Fprintf(out, "trace %s: %s; * marks the critical path\n\n", w.Trace, insight.FormatDuration(w.Latency))
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "  SPAN\tHOST\t%8s\t0%*s\n", "TIME", barCells-1, insight.FormatDuration(w.Extent))
	cell := func(d time.Duration) int { return int(float64(d)/float64(max(w.Extent, 1))*barCells + .5) }
	for _, r := range w.Rows {
		mark, ink, name := " ", "░", strings.Repeat("  ", r.Depth)+printable(r.Name)
		if r.Critical {
			mark, ink = "*", "█"
		}
		if r.Peer != "" {
			name += " → " + printable(r.Peer)
		}
		from := min(cell(r.Offset), barCells-1)
		bar := strings.Repeat(ink, max(0, cell(r.Offset+r.Duration)-from))
		if bar == "" {
			bar = "▏"
		}
		bar = strings.Repeat(" ", from) + bar
		if r.Note != "" {
			bar = fmt.Sprintf("%-*s  %s", barCells, bar, printable(r.Note))
		}
		fmt.Fprintf(table, "%s %s\t%s\t%8s\t%s\n", mark, name, printable(r.Host), insight.FormatDuration(r.Duration), bar)
	}
	fmt.Fprintln(table)
	for _, finding := range w.Findings {
		fmt.Fprintln(table, printable(finding))
	}
	return table.Flush()
}
