//go:build unix

package observe

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
)

// why asks about the time since a moment.
func why(t *testing.T, c *harness.Cluster, since time.Time, flags ...string) (r explain.Report) {
	t.Helper()
	check(t, json.Unmarshal([]byte(c.Must(append([]string{"why", "--json", "--since", since.Format(time.RFC3339Nano)}, flags...)...)), &r))
	return r
}

// expectFirst prepares the cluster, brings a cause about, and asks once. It requires the first finding to
// have the fields that are set in want, and a trace that shows the cause on the host at fault.
//
// It starts again only if the report shows that the machine itself held the hosts up.
func expectFirst(t *testing.T, c *harness.Cluster, want explain.Finding, prepare, bringAbout func(), flags ...string) (r explain.Report) {
	t.Helper()
	unplanned := func(f explain.Finding) bool {
		return slices.Contains([]string{"pause", "election", "disk"}, f.Cause) && (f.Cause != want.Cause || f.Host != want.Host)
	}
	harness.Eventually(t, func() error {
		prepare()
		since := time.Now()
		bringAbout()
		if r = why(t, c, since, flags...); len(r.Findings) > 0 && matches(r.Findings[0], want) {
			return nil
		}
		err := fmt.Errorf("want first %+v, got\n%s", want, c.Must(append([]string{"why", "--since", since.Format(time.RFC3339Nano)}, flags...)...))
		if !slices.ContainsFunc(r.Findings, unplanned) {
			t.Fatal(err)
		}
		t.Log("starting again:", err)
		return err
	})
	f := r.Findings[0]
	t.Log(r.Summary, f.Text)
	var w insight.Waterfall
	check(t, json.Unmarshal([]byte(c.Must(append([]string{"trace", "show", f.Trace, "--json"}, flags...)...)), &w))
	if !slices.ContainsFunc(w.Rows, func(r insight.Row) bool {
		return r.Name == f.Cause && r.Critical && (r.Host == f.Host || f.Cause == "lock")
	}) {
		t.Errorf("the trace does not show %s on %s:\n%s", f.Cause, f.Host, c.Must("trace", "show", f.Trace))
	}
	return r
}

func matches(f, want explain.Finding) bool {
	return f.Cause == want.Cause && f.Host == want.Host && f.Neighbour == want.Neighbour && (want.Shard == 0 || f.Shard == want.Shard) &&
		(want.Stage == "" || f.Stage == want.Stage) && strings.Contains(f.Text, want.Text) && f.Requests >= max(1, want.Requests) && f.Advice != ""
}

// An application is hosts a to d of the faulty application. Its three shards are on a, b and
// c, and each leads one.
type application struct {
	*harness.Cluster
	t        *testing.T
	key      []byte
	founders map[string]string
	ledBy    map[string]shard.ID
}

func startApplication(t *testing.T) *application {
	app := &application{harness.New(t, "tcp"), t, identity.GenerateKey(), map[string]string{}, map[string]shard.ID{}}
	for _, name := range []string{"a", "b", "c", "d"} {
		app.founders[name] = app.Add(name).Peer
	}
	for _, h := range app.Hosts {
		app.spawn(h)
	}
	app.Must("balance", "off")
	for i, s := range app.Shards() {
		app.ledBy[app.Hosts[i].Name] = shard.ID(s.ID)
	}
	app.arrange()
	return app
}

func (app *application) spawn(h *harness.Host) {
	self, err := os.Executable()
	check(app.t, err)
	settings, err := json.Marshal(appHost{h.Name, h.Dir, h.Peer, h.API, app.key, app.founders})
	check(app.t, err)
	// The causes must be found without the SDK.
	h.Process = harness.SpawnProgram(app.t, "host "+h.Name, self, []string{faultyAppVariable + "=" + string(settings), "OTEL_SDK_DISABLED=true"})
}

// arrange puts the hosts, the shards and their leaders back, after an earlier cause or a stall of the machine.
func (app *application) arrange() {
	for _, h := range app.Hosts {
		if !h.Running() {
			app.spawn(h)
		}
	}
	app.Must("shard", "move", "--all", "--to", "a,b,c")
	for name, id := range app.ledBy {
		app.Must("shard", "lead", fmt.Sprint(id), "--to", name)
	}
}

func post[T work | faults](app *application, via, route string, body T) {
	text, _ := json.Marshal(body)
	res, err := harness.HTTP.Post("http://"+app.Host(via).API+route, "application/json", strings.NewReader(string(text)))
	if err != nil {
		app.t.Error(err)
		return
	}
	if res.Body.Close(); res.StatusCode != http.StatusOK {
		app.t.Errorf("%s through %s: %s", text, via, res.Status)
	}
}

// with has some hosts suffer faults during a function.
func (app *application) with(f faults, hosts []string, during func()) {
	for _, name := range hosts {
		post(app, name, "/faults", f)
		defer post(app, name, "/faults", faults{})
	}
	during()
}

// repeat does some work so many times, one after another.
func (app *application) repeat(times int, via string, job work) {
	for range times {
		post(app, via, "/work", job)
	}
}

// beside repeats a function in some goroutines for as long as another runs.
func beside(goroutines int, repeated, during func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	for range goroutines {
		running.Go(func() {
			for ctx.Err() == nil {
				repeated()
			}
		})
	}
	during()
}

// The causes share one cluster and take turns, so that none is disturbed by another. Where it
// can, the test makes its requests on d, which has no replica and is never at fault.
func TestWhyGivesEachCauseFirst(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for slow disks and links")
	}
	t.Parallel()
	app := startApplication(t)
	onA, onB, onC := app.ledBy["a"], app.ledBy["b"], app.ledBy["c"]
	cause := func(name string, want explain.Finding, bringAbout func()) {
		t.Run(name, func(t *testing.T) { expectFirst(t, app.Cluster, want, app.arrange, bringAbout) })
	}

	t.Run("nothing", func(t *testing.T) {
		// A busy machine has slow moments, and why is right to report them.
		harness.Eventually(t, func() error {
			began := time.Now()
			app.repeat(10, "d", work{Shard: onA})
			if text := app.Must("why", "--since", began.Format(time.RFC3339Nano)); !strings.HasPrefix(text, "Nothing ") || strings.Count(text, "\n") != 1 {
				return fmt.Errorf("it says\n%s", text)
			}
			return nil
		})
	})
	cause("a slow state machine", explain.Finding{Cause: "state_machine", Stage: "apply", Host: "a", Shard: onA, Requests: 4, Text: "Apply"}, func() {
		app.repeat(4, "d", work{Shard: onA, Cost: 200 * time.Millisecond})
	})
	cause("a slow query that holds up writes", explain.Finding{Cause: "state_machine", Host: "b", Shard: onB, Requests: 4, Text: "A query"}, func() {
		beside(4, func() { app.repeat(1, "d", work{Shard: onB, Cost: time.Millisecond}) }, func() {
			app.repeat(4, "d", work{Shard: onB, Read: true, Cost: 250 * time.Millisecond})
		})
	})
	cause("a lock", explain.Finding{Cause: "lock", Stage: "lock", Host: "c", Shard: onC}, func() {
		job := work{Shard: onC, Lock: 100 * time.Millisecond}
		beside(2, func() { app.repeat(1, "c", job) }, func() { app.repeat(3, "c", job) })
	})
	cause("a neighbour that floods the log", explain.Finding{Cause: "flood", Host: "b", Shard: onA, Neighbour: onB}, func() {
		app.with(faults{PerMiB: 100 * time.Millisecond}, []string{"a", "b", "c"}, func() {
			beside(2, func() { app.repeat(1, "b", work{Shard: onB, Count: 4, Bytes: 256 << 10}) }, func() { app.repeat(12, "d", work{Shard: onA}) })
		})
	})
	cause("the leader's disk", explain.Finding{Cause: "disk", Stage: "leader.sync", Host: "c", Shard: onC, Requests: 5}, func() {
		app.with(faults{Sync: 200 * time.Millisecond}, []string{"c"}, func() { app.repeat(5, "d", work{Shard: onC}) })
	})
	cause("the disk of the follower that the quorum needs", explain.Finding{Cause: "disk", Stage: "follower.sync", Host: "b", Shard: onA, Requests: 4}, func() {
		app.with(faults{Sync: 2 * time.Second}, []string{"c"}, func() {
			app.with(faults{Sync: 200 * time.Millisecond}, []string{"b"}, func() { app.repeat(5, "d", work{Shard: onA}) })
		})
	})
	cause("a hot shard", explain.Finding{Cause: "hot_shard", Host: "a", Shard: onA, Requests: 1000, Text: "% of the requests"}, func() {
		beside(1, func() { app.repeat(1, "b", work{Shard: onB, Cost: 10 * time.Millisecond}) }, func() {
			app.repeat(12, "a", work{Shard: onA, Count: 1000, Cost: 200 * time.Microsecond})
		})
	})
	cause("a slow link", explain.Finding{Cause: "link", Host: "b", Requests: 8}, func() {
		app.with(faults{Send: 120 * time.Millisecond}, []string{"b"}, func() {
			beside(1, func() { app.repeat(1, "d", work{Shard: onB}) }, func() { app.repeat(10, "b", work{Shard: onB}) })
		})
	})
	cause("a paused process", explain.Finding{Cause: "pause", Host: "c", Shard: onC}, func() {
		app.Host("c").Signal(syscall.SIGSTOP)
		var writing sync.WaitGroup
		writing.Go(func() { app.repeat(1, "d", work{Shard: onC}) })
		time.Sleep(700 * time.Millisecond) // which is the fault
		app.Host("c").Signal(syscall.SIGCONT)
		writing.Wait()
	})
	cause("a copy", explain.Finding{Cause: "copy", Host: "a", Shard: onA, Text: "to host d"}, func() {
		app.with(faults{Snapshot: 700 * time.Millisecond}, []string{"a"}, func() {
			beside(4, func() { app.repeat(1, "b", work{Shard: onA, Cost: time.Millisecond}) }, func() { app.Must("shard", "move", fmt.Sprint(onA), "--to", "a,b,d") })
		})
	})
	cause("an election", explain.Finding{Cause: "election", Stage: "route", Host: "b", Shard: onB}, func() {
		app.Host("b").Kill()
		app.repeat(1, "c", work{Shard: onB})
	})
}

func TestWhyCopesWithAHostOfTheReleaseAndADeadOne(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds the release")
	}
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "1")
	old := c.Add("a")
	old.Program = harness.Release(t)
	c.Found("a", "b", "c")
	c.Join("d")
	s := c.Shards()[0]
	c.Must("shard", "move", fmt.Sprint(s.ID), "--to", "a,b,c")

	r := expectFirst(t, c, explain.Finding{Cause: "election", Host: "b"}, func() {
		if !c.Host("b").Running() {
			c.Start(c.Host("b"))
		}
		c.Must("shard", "lead", fmt.Sprint(s.ID), "--to", "b")
	}, func() {
		c.Host("b").Kill()
		ask(t, "http://"+c.Host("d").API+"/rafthost.v1.KVService/Put", `{"key":"aw=="}`, http.Header{"Content-Type": {"application/json"}})
	}, "--endpoints", old.API)
	if len(r.Notes) != 2 || !strings.HasPrefix(r.Notes[0], "Host a runs the first release") || !strings.HasPrefix(r.Notes[1], "Host b is down") {
		t.Errorf("the notes are %q", r.Notes)
	}
	if text := c.Must("top", "--endpoints", c.Host("c").API); !strings.Contains(text, "1 more with a member down") {
		t.Errorf("top printed\n%s", text)
	}

	c.Host("c").Kill()
	c.Host("d").Kill()
	if r := c.Run("why", "--endpoints", old.API); r.Status != 1 || !strings.Contains(r.Stderr, "first release") {
		t.Errorf("with only the release left: %v", r)
	}
	if r := c.Run("why", "--since", "0s"); r.Status != 2 {
		t.Errorf("with no time to look back over: %v", r)
	}
}
