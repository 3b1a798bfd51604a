// The browser's driver is slow to compile, so these tests need a tag.

//go:build browser

package observe

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"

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

// await waits until a script gives true.
func (p page) await(script string) {
	p.t.Helper()
	harness.Eventually(p.t, func() error {
		if !evaluate[bool](p, "Boolean("+script+")") {
			return fmt.Errorf("it is not true that %s", script)
		}
		return nil
	})
}

// pixels counts those of a canvas that have a colour.
func (p page) pixels(id string, r, g, b int) int {
	return evaluate[int](p, fmt.Sprintf(`(() => {
		const canvas = document.getElementById(%q), { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
		return data.filter((v, i) => i %% 4 === 0 && v === %d && data[i + 1] === %d && data[i + 2] === %d).length;
	})()`, id, r, g, b))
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
