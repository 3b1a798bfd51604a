package observe

import (
	"bytes"
	"context"
	"encoding/gob"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/shard"
)

const (
	callSpans  = "observe.spans"
	callReport = "observe.report"
	// callTimeout bounds the wait for a host that seems live but may not be.
	callTimeout = 3 * time.Second
	// saveDelay lets the slower replicas finish before a slow trace is saved.
	saveDelay = 500 * time.Millisecond
)

// A Gatherer asks all hosts what they have seen, over the cluster's own connections.
type Gatherer struct {
	telemetry *Telemetry
	cluster   *cluster.Cluster
	host      *host.Host

	overview   recent[insight.Overview]
	history    recent[insight.History]
	why        recent[explain.Report]
	explaining turnstile
}

func newGatherer(t *Telemetry, c *cluster.Cluster, h *host.Host) *Gatherer {
	return &Gatherer{
		telemetry: t, cluster: c, host: h, explaining: newTurnstile(),
		overview: newRecent[insight.Overview](recentAge), history: newRecent[insight.History](recentAge), why: newRecent[explain.Report](whyAge),
	}
}

// Attach has a host answer its peers' gatherers, and returns its own.
func (t *Telemetry) Attach(c *cluster.Cluster) *Gatherer {
	g := newGatherer(t, c, c.Host())
	handle(g.host, callReport, g.report)
	handle(g.host, callSpans, func(_ context.Context, ids []trace.TraceID) (spansReply, error) {
		return spansReply{t.spans.find(ids), time.Now()}, nil
	})
	return g
}

func encode[T any](v T) ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(v)
	return b.Bytes(), err
}

func decode[T any](b []byte) (v T, err error) {
	err = gob.NewDecoder(bytes.NewReader(b)).Decode(&v)
	return v, err
}

func handle[Request, Reply any](h *host.Host, name string, serve func(context.Context, Request) (Reply, error)) {
	h.Handle(name, func(ctx context.Context, _ shard.HostID, b []byte) ([]byte, error) {
		request, err := decode[Request](b)
		if err != nil {
			return nil, err
		}
		reply, err := serve(ctx, request)
		if err != nil {
			return nil, err
		}
		return encode(reply)
	})
}

// askAll calls take, for one at a time, with the reply of each host that gives one.
func askAll[Request, Reply any](ctx context.Context, h *host.Host, name string, request Request, take func(from shard.HostID, reply Reply, answered time.Time)) error {
	b, err := encode(request)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var mu sync.Mutex
	var calls sync.WaitGroup
	for _, m := range h.Members() {
		if !m.Live {
			continue
		}
		calls.Go(func() {
			b, err := h.Call(ctx, m.ID, name, b)
			answered := time.Now()
			if err != nil {
				return
			}
			if reply, err := decode[Reply](b); err == nil {
				mu.Lock()
				defer mu.Unlock()
				take(m.ID, reply, answered)
			}
		})
	}
	calls.Wait()
	return nil
}

type spansReply struct {
	Traces traces
	Now    time.Time
}

func (g *Gatherer) gather(ctx context.Context, ids ...trace.TraceID) (traces, error) {
	all, asked := traces{}, time.Now()
	err := askAll(ctx, g.host, callSpans, ids, func(_ shard.HostID, reply spansReply, answered time.Time) {
		skew := explain.ClockSkew(asked.UnixNano(), reply.Now.UnixNano(), answered.UnixNano())
		for id, spans := range reply.Traces {
			for _, s := range spans {
				s.Start = s.Start.Add(-skew)
				all[id] = append(all[id], s)
			}
		}
	})
	return all, err
}

// Trace lays out what the hosts still have of a trace.
func (g *Gatherer) Trace(ctx context.Context, id trace.TraceID) (insight.Waterfall, error) {
	if w, err := g.slowTrace(ctx, id); err != nil || len(w.Rows) > 0 {
		return w, err
	}
	found, err := g.gather(ctx, id)
	return insight.Build(id.String(), found[id]), err
}

// SaveSlowTraces gathers the spans of this host's slowest requests until ctx ends.
func (g *Gatherer) SaveSlowTraces(ctx context.Context) {
	ring := g.telemetry.spans
	for {
		select {
		case <-ring.unsaved:
		case <-ctx.Done():
			return
		}
		ids := ring.toSave()
		if len(ids) == 0 {
			continue
		}
		if !backoff.Sleep(ctx, saveDelay) {
			return
		}
		if found, err := g.gather(ctx, ids...); err == nil {
			ring.save(found)
		}
	}
}
