// Package console serves the read-only web console, and the JSON behind it and
// behind "raft-host trace", "top" and "why". The page has no build step.
package console

import (
	"cmp"
	"context"
	"embed"
	"encoding/json"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/access"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

//go:embed static
var static embed.FS

// policy lets the page load and ask nothing but its own host, and makes the
// browser refuse any string that is assigned as markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

const gatherTimeout = 8 * time.Second

// A Source gathers what the console shows.
type Source interface {
	Overview(ctx context.Context) (*insight.Overview, error)
	History(ctx context.Context) (*insight.History, error)
	Why(ctx context.Context, since time.Time, over time.Duration) (explain.Report, error)
	RecentWhy(ctx context.Context) (*explain.Report, error)
	Trace(ctx context.Context, id trace.TraceID) (insight.Waterfall, error)
}

// Patterns match every request that is for the console.
var Patterns = []string{"/{$}", "/console/"}

// Handler serves the console. Serving returns why the host cannot answer now, or nil.
func Handler(source Source, serving func() error) http.Handler {
	mux := http.NewServeMux()
	get := func(route string, serve http.HandlerFunc) {
		mux.HandleFunc("GET "+route, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Security-Policy", policy)
			w.Header().Set("X-Content-Type-Options", "nosniff")
			w.Header().Set("Cache-Control", "no-store")
			ctx, cancel := context.WithTimeout(r.Context(), gatherTimeout)
			defer cancel()
			serve(w, r.WithContext(ctx))
		})
	}
	// The types are given here because Windows would take them from its registry.
	file := func(route, name, contentType string) {
		get(route, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", contentType+"; charset=utf-8")
			http.ServeFileFS(w, r, static, "static/"+name)
		})
	}
	file("/{$}", "console.html", "text/html")
	file("/console/console.css", "console.css", "text/css")
	scripts, _ := fs.Glob(static, "static/*.js") // the pattern is well formed
	for _, script := range scripts {
		file("/console/"+path.Base(script), path.Base(script), "text/javascript")
	}
	get(insight.OverviewPath, func(w http.ResponseWriter, r *http.Request) {
		answer(w, serving, func() (*insight.Overview, error) {
			overview, err := source.Overview(r.Context())
			if err == nil && access.CallerOf(r.Context()).Role() < access.Read {
				overview = withoutNames(*overview)
			}
			return overview, err
		})
	})
	get(insight.HistoryPath, func(w http.ResponseWriter, r *http.Request) {
		answer(w, serving, func() (*insight.History, error) { return source.History(r.Context()) })
	})
	get(insight.WhyPath, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery == "" { // as every open page asks, again and again
			answer(w, serving, func() (*explain.Report, error) { return source.RecentWhy(r.Context()) })
			return
		}
		since, err := insight.ParseSince(cmp.Or(r.URL.Query().Get("since"), insight.WhySince), time.Now())
		if err != nil {
			http.Error(w, "since: "+err.Error(), http.StatusBadRequest)
			return
		}
		over, err := time.ParseDuration(cmp.Or(r.URL.Query().Get("over"), "0"))
		if err != nil || over < 0 {
			http.Error(w, "over must be a length of time, such as 100ms", http.StatusBadRequest)
			return
		}
		answer(w, serving, func() (explain.Report, error) { return source.Why(r.Context(), since, over) })
	})
	get(insight.TracePath+"{id}", func(w http.ResponseWriter, r *http.Request) {
		id, err := trace.TraceIDFromHex(r.PathValue("id"))
		if err != nil {
			http.Error(w, "a trace's ID is 32 hexadecimal digits in lower case", http.StatusBadRequest)
			return
		}
		answer(w, serving, func() (insight.Waterfall, error) { return source.Trace(r.Context(), id) })
	})
	return mux
}

// withoutNames leaves out the names of shards, which are an application's keys.
func withoutNames(o insight.Overview) *insight.Overview {
	o.Shards = slices.Clone(o.Shards)
	for i := range o.Shards {
		o.Shards[i].Name = ""
	}
	return &o
}

func answer[T any](w http.ResponseWriter, serving func() error, gather func() (T, error)) {
	var result T
	err := serving()
	if err == nil {
		result, err = gather()
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(result) // the caller has gone
}
