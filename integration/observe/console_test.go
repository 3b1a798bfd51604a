// The browser's driver is slow to compile, so these tests need a tag.

//go:build browser

package observe

import (
	"context"
	"encoding/base64"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/operator/console"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/internal/testing/harness"
)

var screenshots = flag.String("screenshots", "", "save the console's pages in `DIR`")

// A page is a tab of headless Chromium.
type page struct {
	t   *testing.T
	ctx context.Context
}

// browse starts a browser that can reach only loopback.
func browse(t *testing.T) page {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.NoSandbox, chromedp.DisableGPU,
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-proxy-server", true))
	ctx, cancel := context.WithTimeout(context.Background(), 3*harness.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	p := page{t, ctx}
	p.do(chromedp.EmulateViewport(1440, 900))
	return p
}

func (p page) do(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	check(p.t, chromedp.Do(p.ctx, steps...))
}

// open loads the console. From then on an exception, or anything that the page's
// policy has to block, fails the test.
func (p page) open(url string) {
	messages, read := chromedp.Console(p.ctx), make(chan struct{})
	var over atomic.Bool
	go func() {
		defer close(read)
		for m, err := range messages {
			if err != nil || over.Load() {
				return
			}
			if m.IsException() || m.Source == "security" {
				p.t.Errorf("the page says %v", m)
			}
		}
	}()
	p.t.Cleanup(func() {
		over.Store(true)
		_ = chromedp.Cancel(p.ctx) // the browser is killed next
		<-read
	})
	p.do(chromedp.Navigate(url))
}

func evaluate[T any](p page, script string) T {
	p.t.Helper()
	result, err := chromedp.Run(p.ctx, chromedp.Evaluate[T](script))
	check(p.t, err)
	return result
}

// expect waits until an element's text has all the parts.
func (p page) expect(selector string, parts ...string) {
	p.t.Helper()
	harness.Eventually(p.t, func() error {
		text := evaluate[string](p, fmt.Sprintf(`document.querySelector(%q)?.textContent ?? ""`, selector))
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return fmt.Errorf("%s has no %q in %q", selector, part, text)
			}
		}
		return nil
	})
}

func (p page) expectNoOverflow() {
	p.t.Helper()
	if extra := evaluate[int](p, `document.documentElement.scrollWidth - innerWidth`); extra > 0 {
		p.t.Errorf("the page is %d pixels too wide", extra)
	}
}

func (p page) save(name string) {
	if *screenshots != "" {
		png, err := chromedp.Run(p.ctx, chromedp.FullScreenshot(100))
		check(p.t, errors.Join(err, os.WriteFile(filepath.Join(*screenshots, name+".png"), png, 0o644)))
	}
}

func TestConsoleShowsALiveClusterWhoseHostIsNamedInMarkup(t *testing.T) {
	t.Parallel()
	const markup = `"'><img><script>alert(1)</script><u>&amp;`
	p := browse(t)
	c := harness.New(t, "quic", "--shards", "4")
	c.Found("a", "b")
	c.Must("balance", "off") // so that the held move is the only one
	c.Start(c.Add(markup, "--join", c.Host("a").Peer, "--zone", "<u>zone</u>"))
	first := c.Shards()[0]
	id, target := fmt.Sprint(first.ID), `b,"`+strings.ReplaceAll(markup, `"`, `""`)+`"`
	c.Must("shard", "move", id, "--to", target, "--hold")
	c.Must("shard", "lead", id, "--to", markup)

	p.open("http://" + c.Host("a").API)
	p.expect("#health", "every shard has a quorum")
	p.expect("#hosts", markup, "<u>zone</u>", c.Host("b").Peer)
	p.expect("#hosts tr:last-child td.peers", markup)
	p.expect("#changes", "Shard "+id, "joint, held", "Old voters2 of 2 answer, 2 neededmajority", "New voters2 of 2 answer, 2 neededmajority", markup)

	// The Go client would read first, and the list has only a trace's slowest request.
	ask(t, "http://"+c.Host("a").API+"/rafthost.v1.KVService/Put", fmt.Sprintf(`{"key":%q}`, base64.StdEncoding.EncodeToString([]byte(keyIn(first, "k")))),
		http.Header{"Content-Type": {"application/json"}, "Traceparent": {"00-" + strings.Repeat("1", 32) + "-" + callerSpan + "-01"}})
	p.expect("#slow", "write", "shard "+id)
	p.do(chromedp.Click("#slow a"))
	p.expect("#waterfall", "Longest on the critical path", "leader.sync", "follower.sync", markup)
	p.expect("#trace-id", strings.TrimPrefix(evaluate[string](p, "location.hash"), "#"))
	p.expect("#ranking", "Slowest", markup)
	p.do(chromedp.Click("#ranking button"))
	p.expect("#shard", "Shard "+id, "led by "+markup)
	if n := evaluate[int](p, `document.body.querySelectorAll("img, script, u").length`); n != 0 {
		t.Errorf("a name made %d elements", n)
	}
	p.expectNoOverflow()
	p.save("markup")

	c.Host(markup).Kill()
	p.expect("#hosts", "not answering", "silent")
	p.expect("#changes", "New voters1 of 2 answer, 2 neededno majority")
	p.expect("#health", "without a quorum")
	p.save("degraded")
	c.Host("a").Kill()
	p.expect("#health", "this host is not answering")
}

// crowd is an overview of many shards, of which one is slow.
type crowd struct{ shards, slow int }

func (c crowd) Overview(context.Context) (*insight.Overview, error) {
	o := &insight.Overview{Cluster: "1", From: "a", Hosts: []insight.Host{{Name: "a", Answered: true}}}
	for id := 1; id <= c.shards; id++ {
		s := insight.Shard{ID: uint64(id), Leader: "a", Rate: 1, Latency: time.Duration(200+id*id%997) * time.Microsecond}
		if id == c.slow {
			s.Latency = 2 * time.Second
		}
		o.Shards = append(o.Shards, s)
	}
	return o, nil
}

func (crowd) Trace(context.Context, trace.TraceID, string) (insight.Waterfall, error) {
	return insight.Waterfall{}, nil
}

func TestConsoleFindsOneSlowShardInTenThousand(t *testing.T) {
	t.Parallel()
	p := browse(t)
	server := httptest.NewServer(console.Handler(crowd{shards: 10_000, slow: 7321}, func() error { return nil }))
	t.Cleanup(server.Close)
	p.open(server.URL)
	p.expect("#totals", "10,000")
	p.expect("#ranking tr:nth-child(2)", "7321", "2.00 s")
	if n := evaluate[int](p, `document.querySelectorAll("*").length`); n > 500 {
		t.Errorf("the page has %d elements", n)
	}

	// The one cell in the colour of the scale's top is the slow shard's.
	cell := evaluate[[]float64](p, `(() => {
		const heat = document.getElementById("heat"), box = heat.getBoundingClientRect(), hits = [];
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
