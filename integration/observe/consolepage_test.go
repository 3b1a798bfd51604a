//go:build browser

package observe

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/console"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

// A stage serves the console with a cluster that the test makes up.
type stage struct {
	url string
	// refusal, unless nil, is the body of a 403 for every request of the page's scripts.
	refusal atomic.Pointer[string]

	mu       sync.Mutex
	overview insight.Overview
	// refreshes counts the overviews. It is in each as the first host's rate.
	refreshes int
	traceErr  error
}

const stagedTrace = "4bf92f3577b34da6a3ce929d0e0e4736"

func newStage(t *testing.T, hosts, shards int) *stage {
	s := &stage{overview: insight.Overview{Cluster: "1", From: "a"}}
	o := &s.overview
	latency := map[string]insight.Quantiles{}
	for _, name := range []string{"write", "read", "queue", "log.sync", "quorum", "apply"} {
		latency[name] = insight.Quantiles{P50: 12300 * time.Microsecond, P99: 45600 * time.Microsecond}
	}
	name := func(i int) string { return fmt.Sprint("storage-node-", i%hosts) }
	for i := range hosts {
		h := insight.Host{Name: name(i), Address: "127.0.0.1:7600", Answered: true, Latency: latency, Peers: map[string]insight.Peer{}}
		for peer := 1; peer < hosts; peer++ {
			h.Peers[name(i+peer)] = insight.Peer{Live: true, RoundTrip: 1230 * time.Microsecond, FramesLost: 1234}
		}
		o.Hosts = append(o.Hosts, h)
	}
	for id := 1; id <= shards; id++ {
		o.Shards = append(o.Shards, insight.Shard{
			ID: uint64(id), Leader: name(id), Voters: []string{name(id), name(id + 1), name(id + 2)}, Rate: 1, Latency: time.Duration(200+id*id%997) * time.Microsecond,
		})
	}
	pages := console.Handler(s, func() error { return nil })
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if refusal := s.refusal.Load(); refusal != nil {
			http.Error(w, *refusal, http.StatusForbidden)
		} else {
			pages.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	s.url = server.URL
	return s
}

func (s *stage) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
}

// awaitRefresh waits until the page shows an overview from after the call.
func (s *stage) awaitRefresh(p page) {
	p.t.Helper()
	s.mu.Lock()
	before := s.refreshes
	s.mu.Unlock()
	p.await(fmt.Sprintf(`Number(document.querySelector("#totals div:nth-child(3) dd")?.textContent) > %d`, before))
}

func (s *stage) Overview(context.Context) (*insight.Overview, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := s.overview
	o.Hosts, o.Shards = slices.Clone(o.Hosts), slices.Clone(o.Shards)
	s.refreshes++
	o.Hosts[0].Rate = float64(s.refreshes)
	return &o, nil
}

func (*stage) History(context.Context) (*insight.History, error) {
	h := &insight.History{Start: time.Now(), Seconds: make([]insight.Second, 300)}
	for i := range h.Seconds {
		h.Seconds[i] = insight.Second{Requests: 1000, P50: time.Millisecond, P99: 5 * time.Millisecond}
	}
	h.Seconds[150] = insight.Second{Requests: 20, P50: time.Millisecond, P99: 1200 * time.Millisecond, Elections: 3, Moves: 1}
	return h, nil
}

func (*stage) Why(context.Context, time.Time, time.Duration) (explain.Report, error) {
	return explain.Report{Summary: "Nothing was slow.", Findings: []explain.Finding{}, Notes: []string{}}, nil
}

func (s *stage) RecentWhy(ctx context.Context) (*explain.Report, error) {
	report, err := s.Why(ctx, time.Time{}, 0)
	return &report, err
}

func (s *stage) Trace(_ context.Context, id trace.TraceID) (insight.Waterfall, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return insight.Build(id.String(), []insight.Span{{ID: "1", Name: "write", Host: "a", Duration: time.Second}}), s.traceErr
}

func TestConsoleFindsOneSlowShardInTenThousand(t *testing.T) {
	t.Parallel()
	p := browse(t)
	s := newStage(t, 1, 10_000)
	s.change(func() { s.overview.Shards[7320].Latency = 2 * time.Second })
	p.open(s.url)
	p.expect("#totals", "10,000")
	p.expect("#ranking tr:nth-child(2)", "7321", "2.00 s")
	if n := evaluate[int](p, `document.querySelectorAll("*").length`); n > 600 {
		t.Errorf("the page has %d elements", n)
	}

	// The one cell in the colour of the scale's top is the slow shard's.
	cell := evaluate[[]float64](p, `(() => {
		const heat = document.getElementById("heat");
		heat.scrollIntoView();
		const box = heat.getBoundingClientRect(), hits = [];
		const { data } = heat.getContext("2d").getImageData(0, 0, heat.width, heat.height);
		for (let i = 0; i < data.length; i += 4) if (data[i] === 255 && data[i + 1] === 236 && data[i + 2] === 200) hits.push(i / 4);
		const mean = of => hits.reduce((sum, i) => sum + of(i), 0) / hits.length + 0.5;
		return [box.x + mean(i => i % heat.width), box.y + mean(i => Math.floor(i / heat.width)), hits.length];
	})()`)
	if cell[2] < 9 {
		t.Errorf("the slow shard has %v pixels", cell[2])
	}
	p.do(chromedp.MouseClickXY(cell[0], cell[1]))
	p.expect("#shard", "Shard 7321", "2.00 s")
	p.save("crowd")

	p.do(chromedp.EmulateViewport(420, 900))
	p.expectNoOverflow()
	p.save("narrow")
}

func TestConsoleKeepsTheFocusAndTheSelectionThroughRefreshes(t *testing.T) {
	t.Parallel()
	p, s := browse(t), newStage(t, 3, 5)
	p.open(s.url)
	p.expect("#ranking", "Slowest")
	p.await(`(document.querySelector("#ranking tr:nth-child(2) button").focus(), getSelection().selectAllChildren(document.querySelector("#hosts .address")), true)`)
	s.change(func() { s.overview.Shards[0].Latency = time.Second }) // which moves shard 5 down a row
	s.awaitRefresh(p)
	p.expect("#ranking tr:nth-child(2)", "1.00 s")
	if got := evaluate[string](p, `[document.activeElement.dataset.shard, getSelection(), document.querySelectorAll(".held").length].join()`); got != "5,127.0.0.1:7600,0" {
		t.Errorf("the shard in focus, the selection and the number of paused parts are %s", got)
	}

	// A figure that is selected stays until it is let go, and its part says so.
	selected := evaluate[string](p, `(getSelection().selectAllChildren(document.querySelector("#hosts td:nth-child(4)")), String(getSelection()))`)
	s.awaitRefresh(p)
	p.await(fmt.Sprintf(`String(getSelection()) === %q && document.querySelector("#hosts.held")`, selected))
	p.await(`(getSelection().removeAllRanges(), !document.querySelector(".held"))`)
}

func TestConsoleBringsATraceIntoViewAndAsksAgainForOneThatFailed(t *testing.T) {
	t.Parallel()
	p, s := browse(t), newStage(t, 3, 5)
	s.change(func() { s.traceErr = errors.New("not just now") })
	p.open(s.url + "/#" + strings.ToUpper(stagedTrace))
	p.expect("#waterfall", "could not be gathered", "not just now")
	const inView = `scrollY > 0 && document.querySelector("#waterfall").getBoundingClientRect().top < innerHeight`
	p.await(inView)
	s.change(func() { s.traceErr = nil })
	p.expect("#waterfall", "The caller waited 1.00 s")

	p.await(`(scrollTo(0, 0), location.hash = "nonsense")`)
	p.expect("#waterfall", "32 hexadecimal digits")
	p.await(inView)

	s.refusal.Store(new(`{"code":"permission_denied","message":"this host is not known by that name"}`))
	p.await(`document.querySelector("#health").textContent === "this host has refused: this host is not known by that name"`)
}

func TestConsoleOpensEveryMoveNamesLeadersPlotsHistoryAndFits1280Pixels(t *testing.T) {
	t.Parallel()
	p, s := browse(t), newStage(t, 7, 70)
	s.change(func() {
		voters := []insight.Voter{{Host: "storage-node-0", Reachable: true}}
		for id := range uint64(20) {
			s.overview.Changes = append(s.overview.Changes, insight.Change{Shard: id + 1, Phase: "joint", Old: voters, New: voters})
		}
	})
	p.do(chromedp.EmulateViewport(1280, 900))
	p.open(s.url)
	p.expect("#changes", "Shard 8", "4 hidden")
	p.do(chromedp.Click("#changes .more"))
	s.awaitRefresh(p)
	p.await(`document.querySelectorAll("#changes .change-row").length === 20`)

	p.await(`Object.assign(document.querySelector("#order"), { value: "leader" }).dispatchEvent(new Event("change"))`)
	p.expect("#bands div:nth-child(3)", "storage-node-2", "10 shards")
	point := func(selector, beside string) {
		at := evaluate[[]float64](p, fmt.Sprintf(`(() => {
			document.querySelector(%[1]q).scrollIntoView({ block: "center" });
			const x = document.querySelector(%[1]q).getBoundingClientRect(), y = document.querySelector(%[2]q).getBoundingClientRect();
			return [x.x + x.width * 150.5 / 300, y.y + y.height / 3];
		})()`, selector, beside))
		p.do(chromedp.MouseEvent("mouseMoved", at[0], at[1]))
	}
	point("#heat", "#bands div:nth-child(3)")
	p.expect("#shard", "led by storage-node-2")
	point("#placement", "#placement")
	p.expect("#placed", "Shard 36", "storage-node-3")
	p.expect("#moment", "3 elections", "1 move")
	point("#history svg", "#history svg")
	p.expect("#moment", "20 requests", "p99 1.20 s", "3 elections")

	p.expectNoOverflow()
	if clipped := evaluate[[]string](p, `[...document.querySelectorAll("section, .scroll, .host")].filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent.slice(0, 40))`); len(clipped) > 0 {
		t.Errorf("these are clipped: %q", clipped)
	}
	p.save("seven-hosts")
}
