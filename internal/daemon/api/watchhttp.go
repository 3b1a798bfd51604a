package api

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/watchcursor"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// watchOverHTTP serves GET /watch, as JSON Lines or, to a browser's EventSource, as server-sent events.
func (s *kvService) watchOverHTTP(serving func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		out := &lineWriter{response: w, forBrowser: strings.Contains(r.Header.Get("Accept"), "text/event-stream")}
		var err error
		if out.request, err = parseWatch(r); err == nil {
			err = cmp.Or(serving(), charge(r.Context(), streamBytes))
		}
		if err == nil {
			err = s.serveWatch(r.Context(), out.request, out.send)
		}
		if out.buffer == nil {
			http.Error(w, err.Error(), statusOf(err))
			return
		}
		out.line(apiconv.WatchLine{Type: "error", Error: err.Error(), Cursor: out.cursor.Cursor.String()})
		_ = out.flush() // the client may have gone
	}
}

func parseWatch(r *http.Request) (request ops.WatchRequest, err error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return request, fmt.Errorf("%w: %w", ops.ErrInvalid, err)
	}
	flags := map[string]*bool{"initial": &request.Initial, "keys_only": &request.KeysOnly, "progress": &request.Progress}
	for name, values := range query {
		switch value := values[0]; {
		case len(values) > 1 || query.Has("key") && query.Has("prefix"):
			return request, fmt.Errorf("%w: give each parameter once, and only one of key and prefix", ops.ErrInvalid)
		case name == "key" || name == "prefix":
			request.Key, request.Exact = []byte(value), name == "key"
		case name == "from":
			request.After = value
		case flags[name] == nil:
			return request, fmt.Errorf("%w: the parameters are key, prefix, from, initial, keys_only and progress, not %.40q", ops.ErrInvalid, name)
		default:
			if *flags[name], err = strconv.ParseBool(cmp.Or(value, "true")); err != nil {
				return request, fmt.Errorf("%w: %s must be true or false", ops.ErrInvalid, name)
			}
		}
	}
	request.After = cmp.Or(r.Header.Get("Last-Event-Id"), request.After)
	return request, nil
}

func statusOf(err error) int {
	_, refused := errors.AsType[ops.Refusal](err)
	switch {
	case refused || errors.Is(err, feed.ErrBadCursor):
		return http.StatusBadRequest
	case errors.Is(err, feed.ErrCursorLost):
		return http.StatusGone
	case errors.Is(err, apiconv.ErrDenied):
		return http.StatusForbidden
	case errors.Is(err, shard.ErrNeedsUpgrade):
		return http.StatusPreconditionFailed
	}
	return http.StatusServiceUnavailable
}

// A lineWriter writes a watch's events, each with the cursor after it.
type lineWriter struct {
	response   http.ResponseWriter
	request    ops.WatchRequest
	forBrowser bool
	cursor     watchcursor.Tracker
	// buffer is nil until the watch has begun. It keeps the first error for flush.
	buffer *bufio.Writer
	json   *json.Encoder
}

func (l *lineWriter) send(w *kv.Watch, changes *ops.Changes) (err error) {
	if l.buffer == nil {
		if l.cursor.Cursor, err = feed.ParseCursor(w.Cursor()); err != nil {
			return err
		}
		l.begin()
		l.line(apiconv.WatchLine{Type: "ready", Cursor: w.Cursor()})
		return l.flush()
	}
	l.cursor.Add(*changes)
	// An EventSource resumes from the last line, so it needs its cursor kept up to date.
	for e := new(ops.Event); l.cursor.Next(e, l.request.Progress || l.forBrowser); {
		l.line(apiconv.NewWatchLine(e, l.request.KeysOnly, l.cursor.Cursor.String()))
	}
	if l.forBrowser && len(changes.Events) == 0 {
		_, _ = l.buffer.WriteString(":\n\n") // a comment, which keeps proxies from closing the stream
	}
	return l.flush()
}

func (l *lineWriter) begin() {
	header := l.response.Header()
	if header.Set("Content-Type", "text/plain; charset=utf-8"); l.forBrowser {
		header.Set("Content-Type", "text/event-stream")
	}
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	l.buffer = bufio.NewWriter(l.response)
	l.json = json.NewEncoder(l.buffer)
	l.json.SetEscapeHTML(false)
}

func (l *lineWriter) line(line apiconv.WatchLine) {
	if l.forBrowser {
		_, _ = fmt.Fprintf(l.buffer, "id: %s\ndata: ", line.Cursor)
		defer func() { _ = l.buffer.WriteByte('\n') }()
	}
	_ = l.json.Encode(line)
}

func (l *lineWriter) flush() error {
	return cmp.Or(l.buffer.Flush(), http.NewResponseController(l.response).Flush())
}
