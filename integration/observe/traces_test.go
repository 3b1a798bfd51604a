package observe

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/internal/testing/harness"
)

const (
	callerSpan = "00f067aa0ba902b7"
	secret     = "do-not-export"
	slowSync   = 500 * time.Millisecond // from which a request is logged as slow
)

// observed is hosts a, b and c, with two shards, and their collector.
type observed struct {
	*harness.Cluster
	t         *testing.T
	collector *collector
	shards    []harness.Shard
	traces    int
}

func observe(t *testing.T) *observed {
	o := &observed{t: t, collector: newCollector(t), Cluster: harness.New(t, "quic", "--shards", "2")}
	o.Env = o.collector.overHTTP
	o.Found("a", "b", "c")
	o.Host("b").Stop()
	o.Env = o.collector.overGRPC
	o.Start(o.Host("b"))
	o.shards = o.Shards()
	return o
}

// leadOnA has a lead both shards.
func (o *observed) leadOnA() {
	for _, s := range o.shards {
		o.Must("shard", "lead", fmt.Sprint(s.ID), "--to", "a")
	}
}

// call makes a request of the API with a traceparent, and returns the trace's ID.
func (o *observed) call(via, procedure, body string) string {
	o.traces++
	id := fmt.Sprintf("4bf92f3577b34da6%016x", o.traces)
	ask(o.t, "http://"+o.Host(via).API+"/rafthost.v1.KVService/"+procedure, body,
		http.Header{"Content-Type": {"application/json"}, "Traceparent": {"00-" + id + "-" + callerSpan + "-01"}})
	return id
}

// expectTree repeats a request until its trace is the one wanted. Another shape is
// no fault by itself: on a loaded machine a leader may move, or an attempt be repeated.
func (o *observed) expectTree(request func() string, want ...string) (spans []span) {
	o.t.Helper()
	slices.Sort(want)
	harness.Eventually(o.t, func() error {
		o.leadOnA()
		id := request()
		for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
			if spans = o.collector.trace(id); slices.Equal(tree(spans), want) {
				return nil
			}
		}
		return fmt.Errorf("the spans are\n\t%s\nwant\n\t%s", strings.Join(tree(spans), "\n\t"), strings.Join(want, "\n\t"))
	})
	return spans
}

// shared returns the sync or the frame to which a stage links.
func (o *observed) shared(stage span) (shared span) {
	o.t.Helper()
	if len(stage.GetLinks()) != 1 {
		o.t.Fatalf("%s has %d links", stage.label(), len(stage.GetLinks()))
	}
	harness.Eventually(o.t, func() error {
		found := o.collector.find(func(s span) bool { return bytes.Equal(s.GetSpanId(), stage.GetLinks()[0].GetSpanId()) })
		if len(found) != 1 {
			return fmt.Errorf("%s links to %d spans", stage.label(), len(found))
		}
		shared = found[0]
		return nil
	})
	return shared
}

// await returns the span of a trace that has a label.
func (o *observed) await(trace, label string) (found span) {
	o.t.Helper()
	harness.Eventually(o.t, func() error {
		spans := o.collector.trace(trace)
		if i := slices.IndexFunc(spans, func(s span) bool { return s.label() == label }); i >= 0 {
			found = spans[i]
			return nil
		}
		return fmt.Errorf("no %s among %q", label, tree(spans))
	})
	return found
}

// expectFinding runs "raft-host trace put" on the first shard until it says something of a write that a led.
func (o *observed) expectFinding(finding string) (w insight.Waterfall) {
	o.t.Helper()
	harness.Eventually(o.t, func() error {
		o.leadOnA()
		w = insight.Waterfall{}
		check(o.t, json.Unmarshal([]byte(o.Must("trace", "put", keyIn(o.shards[0], secret), secret, "--json", "--wait", "1s")), &w))
		if !slices.ContainsFunc(w.Rows, func(r insight.Row) bool { return r.Name == "quorum" && r.Host == "a" }) {
			return fmt.Errorf("host a did not commit the write: %+v", w.Rows)
		}
		if !slices.ContainsFunc(w.Findings, func(f string) bool { return strings.HasPrefix(f, finding) }) {
			return fmt.Errorf("the findings are %q, and none begins with %q", w.Findings, finding)
		}
		return nil
	})
	return w
}

func names(s span, shard uint64) bool {
	return slices.ContainsFunc(s.attribute("raft.shards").GetArrayValue().GetValues(), func(v *commonpb.AnyValue) bool { return v.GetIntValue() == int64(shard) })
}

func TestThreeProcessesExportOneTrace(t *testing.T) {
	t.Parallel()
	o := observe(t)
	encode := func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }
	body := fmt.Sprintf(`{"key":%q,"value":%q}`, encode(keyIn(o.shards[0], secret)), encode(secret))
	spans := o.expectTree(func() string { return o.call("b", "Put", body) },
		callerSpan+" > write@b", "write > route@b", "write > forward@b→a", "write > queue@a", "write > leader.sync@a",
		"write > send@a→b", "write > send@a→c", "write > follower.sync@b", "write > follower.sync@c", "write > quorum@a", "write > apply@a")

	carriers := map[string]string{"leader.sync": "log.sync", "follower.sync": "log.sync", "forward": "frame", "send": "frame"}
	for _, s := range spans {
		if host := s.attribute("raft.host").GetStringValue(); host != s.instance {
			t.Errorf("%s names the host %q", s.label(), host)
		}
		if carriers[s.GetName()] == "" {
			continue
		}
		shared := o.shared(s)
		linksBack := slices.ContainsFunc(shared.GetLinks(), func(l *tracepb.Span_Link) bool {
			return bytes.Equal(l.GetTraceId(), s.GetTraceId()) && bytes.Equal(l.GetSpanId(), s.GetParentSpanId())
		})
		if shared.label() != strings.Replace(s.label(), s.GetName(), carriers[s.GetName()], 1) || !linksBack || !names(shared, o.shards[0].ID) {
			t.Errorf("%s links to %s: %v", s.label(), shared.label(), shared.Span)
		}
	}

	o.expectTree(func() string { return o.call("a", "Scan", "{}") },
		append(slices.Repeat([]string{"fan_out > read@a", "read > route@a", "read > queue@a", "read > confirm@a", "read > query@a"}, 2),
			callerSpan+" > scan@a", "scan > fan_out@a")...)

	harness.Eventually(t, func() error {
		o.collector.mu.Lock()
		defer o.collector.mu.Unlock()
		for _, h := range o.Hosts {
			if !o.collector.metrics[h.Name+" raft_host.stage.duration"] {
				return fmt.Errorf("%s has not exported its stages' latency", h.Name)
			}
			if bytes.Contains(o.collector.raw, []byte(secret)) || strings.Contains(h.Output(), secret) {
				t.Fatal("a key or a value is in the telemetry or in a log")
			}
		}
		return nil
	})
	o.expectDocumented()
}

// expectDocumented requires the manual to name every span and attribute that was exported.
func (o *observed) expectDocumented() {
	text, err := os.ReadFile(manual)
	check(o.t, err)
	for _, s := range o.collector.find(func(span) bool { return true }) {
		words := []string{s.GetName()}
		for _, a := range s.GetAttributes() {
			words = append(words, strings.TrimPrefix(a.GetKey(), "raft."))
		}
		for _, word := range words {
			if !bytes.Contains(text, []byte("`"+word+"`")) {
				o.t.Fatalf("the manual lacks %q, of %s", word, s.label())
			}
		}
	}
}

func TestTracesBlameASlowDiskAndANoisyNeighbour(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for a slow disk")
	}
	t.Parallel()
	o := observe(t)
	slowDown(t, o.Host("c"), slowSync, o.collector.overHTTP...)

	w := o.expectFinding("Slowest replica: follower.sync on c ")
	if d := o.await(w.Trace, "follower.sync@c").duration(); d < slowSync {
		t.Errorf("the slow follower's sync took %v", d)
	}
	if decider := o.await(w.Trace, "quorum@a").attribute("raft.decider").GetStringValue(); decider == "c" {
		t.Error("the quorum is said to have waited for the slow follower")
	}

	o.Host("b").Stop() // after which every write needs c
	w = o.expectFinding("Longest on the critical path: follower.sync on c,")
	if decider := o.await(w.Trace, "quorum@a").attribute("raft.decider").GetStringValue(); decider != "c" {
		t.Errorf("the quorum was completed by %q", decider)
	}
	text := o.Must("trace", "show", w.Trace)
	if !slices.ContainsFunc(strings.Split(text, "\n"), func(line string) bool {
		return strings.HasPrefix(strings.Join(strings.Fields(line), " "), "* follower.sync c ") && strings.Contains(line, "███")
	}) {
		t.Errorf("c's sync is not marked in\n%s", text)
	}
	if !strings.Contains(o.Host("a").Output()+o.Host("c").Output(), `"trace_id":"`+w.Trace) {
		t.Error("the slow write's trace is not in a log")
	}

	noisy := o.shards[1]
	defer flood(t, o.Cluster, keyIn(noisy, "flood"))()
	w = o.expectFinding(fmt.Sprintf("Shard %d filled ", noisy.ID))
	if s := o.await(w.Trace, "follower.sync@c"); s.attribute("raft.neighbour").GetIntValue() != int64(noisy.ID) {
		t.Errorf("the flooding shard is not named in %v", s.Span)
	}
	t.Log("\n" + o.Must("trace", "show", w.Trace))
}

// flood writes large values to a key until stop is called.
func flood(t *testing.T, c *harness.Cluster, key string) (stop func()) {
	kv := c.Client()
	ctx, cancel := context.WithCancel(t.Context())
	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			for ctx.Err() == nil {
				if _, err := kv.Put(ctx, []byte(key), make([]byte, 64<<10)); err != nil && ctx.Err() == nil {
					t.Error(err)
					return
				}
			}
		})
	}
	return func() {
		cancel()
		writers.Wait()
	}
}

func TestACollectorThatNeverAnswersHoldsNothingUp(t *testing.T) {
	t.Parallel()
	mute, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer mute.Close()
	c := harness.New(t, "quic", "--shards", "1")
	// An export would outlast the test's patience, so any wait for one fails it.
	c.Env = []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + mute.Addr().String(), "OTEL_TRACES_SAMPLER=always_on", "OTEL_BSP_SCHEDULE_DELAY=1",
		"OTEL_BSP_MAX_QUEUE_SIZE=8", "OTEL_EXPORTER_OTLP_TIMEOUT=600000", "OTEL_BSP_EXPORT_TIMEOUT=600000",
	}
	c.Found("a")
	c.Must("put", "k", "v")
	check(t, mute.(*net.TCPListener).SetDeadline(time.Now().Add(harness.Patience)))
	export, err := mute.Accept()
	check(t, err)
	defer export.Close()
	kv := c.Client()
	for range 100 {
		_, err := kv.Increment(t.Context(), []byte("n"), 1)
		check(t, err)
	}
	if text := c.Must("trace", "get", "k", "n"); strings.Count(text, "query") < 2 {
		t.Errorf("two reads gave\n%s", text)
	}
	c.Host("a").Stop()
}
