package admin

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
)

const (
	// feedTimeout bounds the start of a stream of events, and each write to it.
	feedTimeout = 30 * time.Second
	// feedTokenInterval is how often a stream with nothing to send looks at its caller's token.
	feedTokenInterval = time.Second
)

// ServeFeed returns a route that streams a watcher as server-sent events, which curl and a
// browser's EventSource can read. An event's data is its value, as text, and its ID the cursor
// after it. The first has the type "ready", and a last one of the type "error" says why the stream
// ended. It ends when its caller no longer has the role [Read].
//
// Watch must pass on the options, whose cursor is from the header Last-Event-ID or the parameter from.
func ServeFeed(watch func(ctx context.Context, r *http.Request, o feed.Options) (feed.Watcher, error)) http.Handler {
	return Require(Read, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		starting, cancel := context.WithTimeout(r.Context(), feedTimeout/2)
		defer cancel()
		var watcher feed.Watcher
		after, err := feed.ParseCursor(cmp.Or(r.Header.Get("Last-Event-Id"), r.URL.Query().Get("from")))
		if err == nil {
			watcher, err = watch(starting, r, feed.Options{After: after})
		}
		if err != nil {
			http.Error(w, err.Error(), feedStatus(err))
			return
		}
		defer watcher.Close()
		w.Header().Set("Content-Type", "text/event-stream")
		w.Header().Set("Cache-Control", "no-store")
		stream := eventStream{bufio.NewWriter(w), http.NewResponseController(w)}
		_ = stream.control.SetReadDeadline(time.Time{}) // it fails if the server has none
		err = stream.run(r.Context(), watcher)
		stream.write("event: error", err.Error())
		_ = stream.flush() // the caller may have gone
	}))
}

func feedStatus(err error) int {
	switch {
	case errors.Is(err, feed.ErrBadCursor), errors.Is(err, cluster.ErrInvalidName):
		return http.StatusBadRequest
	case errors.Is(err, feed.ErrCursorLost):
		return http.StatusGone
	case errors.Is(err, cluster.ErrNoName):
		return http.StatusNotFound
	}
	return http.StatusServiceUnavailable
}

// An eventStream keeps its first error for flush.
type eventStream struct {
	out     *bufio.Writer
	control *http.ResponseController
}

func (s eventStream) run(ctx context.Context, watcher feed.Watcher) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var check func()
	check = func() {
		if RoleOf(ctx) < Read {
			cancel(errors.New("the token no longer holds"))
		} else if ctx.Err() == nil {
			time.AfterFunc(feedTokenInterval, check)
		}
	}
	check()
	cursor := watcher.Cursor()
	s.write("event: ready\nid: "+cursor.String(), "")
	for {
		if err := s.flush(); err != nil {
			return err
		}
		batch, err := watcher.Next(ctx)
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		for _, e := range batch.Events {
			cursor.Set(e.Place)
			s.write("id: "+cursor.String(), string(e.Value))
		}
		if cursor.Advance(&batch); len(batch.Events) == 0 {
			s.begin("id: " + cursor.String() + "\n") // with no data, it only moves the cursor
		}
	}
}

func (s eventStream) begin(fields string) {
	_ = s.control.SetWriteDeadline(time.Now().Add(feedTimeout)) // it fails if the server has none
	_, _ = fmt.Fprintln(s.out, fields)
}

// lineEnds keeps an event's data from ending it, or from setting its other fields.
var lineEnds = strings.NewReplacer("\r\n", "\ndata: ", "\r", "\ndata: ", "\n", "\ndata: ")

func (s eventStream) write(fields, data string) {
	s.begin(fields)
	_, _ = fmt.Fprintf(s.out, "data: %s\n\n", lineEnds.Replace(data))
}

// flush lifts the deadline, which would otherwise end a stream that is only silent.
func (s eventStream) flush() error {
	defer func() { _ = s.control.SetWriteDeadline(time.Time{}) }()
	return cmp.Or(s.out.Flush(), s.control.Flush())
}
