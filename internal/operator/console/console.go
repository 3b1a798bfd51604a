// Package console serves the read-only web console, and the JSON behind it and
// behind "raft-host trace" and "top". The page has no build step.
package console

import (
	"context"
	"embed"
	"encoding/json"
	"net/http"
	"time"

	"go.opentelemetry.io/otel/trace"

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
	Trace(ctx context.Context, id trace.TraceID, only string) (insight.Waterfall, error)
}

// Patterns match every request that is for the console.
var Patterns = []string{"/{$}", "/console/"}

// Handler serves the console. Serving returns why the host cannot answer now, or nil.
func Handler(source Source, serving func() error) http.Handler {
	mux := http.NewServeMux()
	get := func(path string, serve http.HandlerFunc) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Security-Policy", policy)
			w.Header().Set("X-Content-Type-Options", "nosniff")
			w.Header().Set("Cache-Control", "no-store")
			ctx, cancel := context.WithTimeout(r.Context(), gatherTimeout)
			defer cancel()
			serve(w, r.WithContext(ctx))
		})
	}
	// The types are given here because Windows would take them from its registry.
	file := func(path, name, contentType string) {
		get(path, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", contentType+"; charset=utf-8")
			http.ServeFileFS(w, r, static, "static/"+name)
		})
	}
	file("/{$}", "console.html", "text/html")
	file("/console/console.css", "console.css", "text/css")
	for _, script := range []string{"console.js", "dom.js", "heat.js", "waterfall.js"} {
		file("/console/"+script, script, "text/javascript")
	}
	get(insight.OverviewPath, func(w http.ResponseWriter, r *http.Request) {
		answer(w, serving, func() (*insight.Overview, error) { return source.Overview(r.Context()) })
	})
	get(insight.TracePath+"{id}", func(w http.ResponseWriter, r *http.Request) {
		id, err := trace.TraceIDFromHex(r.PathValue("id"))
		if err != nil {
			http.Error(w, "a trace's ID is 32 hexadecimal digits in lower case", http.StatusBadRequest)
			return
		}
		answer(w, serving, func() (insight.Waterfall, error) { return source.Trace(r.Context(), id, r.URL.Query().Get("only")) })
	})
	return mux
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
