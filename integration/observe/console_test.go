//go:build browser

package observe

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/rafthost/raft-host/internal/base/units"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/internal/testing/harness"
)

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
	p.expect("#peers .peers:last-child .chip", markup)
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
	p.expect("#shard", "Shard "+id)
	harness.Eventually(t, func() error {
		c.Must("shard", "lead", id, "--to", markup) // in case a stall has moved the leader
		if text := evaluate[string](p, `document.querySelector("#shard").textContent`); !strings.Contains(text, "led by "+markup) {
			return fmt.Errorf("the shard is shown as %q", text)
		}
		return nil
	})
	if n := evaluate[int](p, `document.body.querySelectorAll("img, script, u").length`); n != 0 {
		t.Errorf("a name made %d elements", n)
	}
	p.expectNoOverflow()
	p.save("markup")

	c.Host(markup).Kill()
	p.expect("#hosts", "not answering")
	p.expect("#peers", "silent")
	p.expect("#changes", "New voters1 of 2 answer, 2 neededno majority")
	p.expect("#health", "without a quorum")
	p.save("degraded")
	c.Host("a").Kill()
	p.expect("#health", "this host is not answering")
}

func TestConsoleShowsWhatALostHostAffectsAndCountsAsStatusDoes(t *testing.T) {
	t.Parallel()
	p := browse(t)
	c := harness.New(t, "quic", "--shards", "12")
	c.Env = []string{"OTEL_SDK_DISABLED=true"}
	c.Found("a", "b", "c", "d")
	c.Must("balance", "off")
	p.open("http://" + c.Host("a").API)

	harness.Eventually(t, func() error { // leaders may still be spreading
		var status struct {
			Hosts []struct{ Replicas, Leaders int64 }
		}
		var top insight.Overview
		check(t, json.Unmarshal([]byte(c.Must("status", "--json")), &status))
		check(t, json.Unmarshal([]byte(c.Must("top", "--json")), &top))
		cells := evaluate[[]string](p, `[...document.querySelectorAll("#hosts td:nth-child(2)")].map(td => td.textContent)`)
		for i, h := range status.Hosts {
			if want := fmt.Sprint(h.Leaders, " / ", h.Replicas); len(cells) != 4 || cells[i] != want || top.Hosts[i].Leading != h.Leaders || top.Hosts[i].Replicas != h.Replicas {
				return fmt.Errorf("status says %s, the console %q and top %+v", want, cells, top.Hosts[i])
			}
		}
		return nil
	})
	shards := c.Shards()
	onD := slices.DeleteFunc(slices.Clone(shards), func(s harness.Shard) bool { return !slices.Contains(s.Voters, "d") })
	doomed := onD[slices.IndexFunc(onD, func(s harness.Shard) bool { return slices.Contains(s.Voters, "c") })]
	if n := p.pixels("placement", 0xff, 0x4d, 0x6a); n > 0 || p.pixels("placement", 0x7d, 0xb7, 0xff) == 0 {
		t.Errorf("the map of a healthy cluster has no leaders, or %d red pixels", n)
	}

	c.Must("shard", "lead", fmt.Sprint(doomed.ID), "--to", "d")
	c.Host("d").Kill()
	c.Must("put", keyIn(doomed, "k"), "v")
	p.expect("#health", "1 host not answering", fmt.Sprint(len(onD), " shards with a member down"), "every shard has a quorum")
	p.expect("#troubles", "a member is down", strings.Join(doomed.Voters, "")+"down")
	p.await(fmt.Sprintf(`document.querySelectorAll("#troubles [data-shard]").length === %d`, len(onD)))
	p.do(chromedp.Click(fmt.Sprintf(`#troubles [data-shard="%d"]`, doomed.ID)))
	p.expect("#shard", fmt.Sprint("Shard ", doomed.ID), "a member is down", "ddown")
	if p.pixels("placement", 0xff, 0x4d, 0x6a) == 0 || p.pixels("heat", 0xff, 0x4d, 0x6a) == 0 {
		t.Error("the maps do not show the member that is down")
	}
	p.await(`document.querySelector("#history .mark.elections")?.getAttribute("d") && document.querySelector("#history .tail").getAttribute("d")`)
	p.await(`document.querySelector("#totals div:nth-child(3) dd").textContent !== "0"`)
	p.expect("#why", "Host d fell silent", "Host d is down")
	p.do(chromedp.Click(`#why a[data-key^="why-election-d-"]`)) // a stall may be listed above it
	p.expect("#waterfall", "Host d fell silent", "election")
	p.save("voter-down")

	c.Host("c").Kill()
	p.expect("#health", "without a quorum")
	p.await(fmt.Sprintf(`[...document.querySelectorAll("#troubles .trouble")].some(row => row.querySelector('[data-shard="%d"]') && row.querySelector("b.bad"))`, doomed.ID))
	p.await(`/no (leader|quorum)/.test(document.querySelector("#ranking tr:nth-child(2)").textContent) && !document.querySelector("#ranking tr:nth-child(2) .swatch")`)
	p.await(`!/ms|µs/.test(document.querySelector("#shard").textContent)`)
	p.save("no-quorum")
}

func TestConsoleShowsLowDisksDrainsAndMovesAndAgreesWithTheCommandOnATrace(t *testing.T) {
	t.Parallel()
	p := browse(t)
	c := harness.New(t, "quic", "--shards", "4")
	c.Found("a", "b", "c", "d")
	var w insight.Waterfall
	check(t, json.Unmarshal([]byte(c.Must("trace", "put", "k", "v", "--json")), &w))
	p.open("http://" + c.Host("a").API + "/#" + w.Trace)
	p.expect("#waterfall", "The caller waited "+units.Duration(w.Latency)+".")
	p.await(fmt.Sprintf(`document.querySelectorAll("#waterfall tbody tr").length === %d`, len(w.Rows)))

	c.Must("host", "drain", "d", "--no-wait")
	c.Start(c.Add("e", "--join", c.Host("a").Peer, "--min-free-mib", "1000000000"))
	p.expect("#hosts tbody tr:nth-child(4)", "draining")
	p.expect("#hosts tbody tr:nth-child(5)", "low on disk")
	p.expect("#health", "1 host low on disk", "1 host draining")
	p.await(`document.querySelector("#history .mark.moves")?.getAttribute("d")`)
	if text := c.Must("top"); !strings.Contains(text, "draining") || !strings.Contains(text, "low on disk") {
		t.Errorf("top printed\n%s", text)
	}
	p.save("draining")
}

func TestConsoleTellsARevokedTokenFromADeadHost(t *testing.T) {
	t.Parallel()
	const token, other = "0123456789abcdef0123456789abcdef", "fedcba9876543210fedcba9876543210"
	p, tokens := browse(t), filepath.Join(t.TempDir(), "tokens")
	check(t, os.WriteFile(tokens, []byte("read "+token+"\n"), 0o600))
	c := harness.New(t, "quic", "--shards", "1", "--api-tokens", tokens)
	c.Found("a")
	p.open("http://operator:" + token + "@" + c.Host("a").API)
	p.expect("#health", "every shard has a quorum")

	check(t, os.WriteFile(tokens, []byte("# changed\nread "+other+"\n"), 0o600))
	p.expect("#health", "the token is no longer accepted")

	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+c.Host("a").API, nil)
	check(t, err)
	req.Header.Set("Accept", "text/html,application/xhtml+xml")
	res, err := harness.HTTP.Do(req)
	check(t, err)
	defer res.Body.Close()
	if res.StatusCode != http.StatusUnauthorized || !strings.HasPrefix(res.Header.Get("Content-Type"), "text/plain") || len(res.Header.Values("WWW-Authenticate")) != 2 {
		t.Errorf("a page without a token gets %s, %v", res.Status, res.Header)
	}
}

// TestConsolePicture makes the picture of the manual.
func TestConsolePicture(t *testing.T) {
	if *screenshots == "" {
		t.Skip("it needs -screenshots")
	}
	p := browse(t)
	c := harness.New(t, "quic", "--shards", "96")
	c.Found("a", "b", "c", "d")
	c.Must("balance", "off")
	kv, shards := c.Client(), c.Shards()
	load := func(d time.Duration) {
		for i, began := 0, time.Now(); time.Since(began) < d; i++ {
			_, err := kv.Put(t.Context(), fmt.Append(nil, i), nil)
			check(t, err)
			_, err = kv.Get(t.Context(), fmt.Append(nil, i))
			check(t, err)
		}
	}
	load(20 * time.Second)
	for _, s := range slices.DeleteFunc(shards, func(s harness.Shard) bool { return slices.Contains(s.Voters, "d") })[:2] {
		c.Must("shard", "move", fmt.Sprint(s.ID), "--to", "a,b,d", "--hold")
	}
	load(12 * time.Second)
	slowDown(t, c.Host("d"), 40*time.Millisecond)
	for _, s := range slices.DeleteFunc(c.Shards(), func(s harness.Shard) bool { return !slices.Contains(s.Voters, "d") })[:20] {
		c.Must("shard", "lead", fmt.Sprint(s.ID), "--to", "d")
	}
	load(15 * time.Second)
	p.open("http://" + c.Host("a").API)
	load(8 * time.Second)
	p.expect("#why li", "The disk of host d is slow")
	p.do(chromedp.Click("#why a"))
	p.expect("#waterfall", "The disk of host d is slow")
	p.save("console")
}
