package access

import (
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/textfile"
)

const (
	// recheckEvery bounds how often requests cause a look at the files.
	recheckEvery = time.Second
	maxFileBytes = 1 << 20
)

// A watched value is parsed from files, and again once their contents have
// changed. Sizes and times would not tell: a copy can keep both. A bad edit
// leaves the last good value in force.
type watched[T any] struct {
	log   *slog.Logger
	parse func(contents []string) (*T, error)
	files []string
	value atomic.Pointer[T]

	mu       sync.Mutex
	contents []string // what value was parsed from
	checked  time.Time
	warned   string // the failure that was logged last
}

func watch[T any](log *slog.Logger, parse func(contents []string) (*T, error), files ...string) (*watched[T], error) {
	w := &watched[T]{log: log, parse: parse, files: files}
	_, err := w.load()
	return w, err
}

// get does not wait for another caller's look at the files.
func (w *watched[T]) get() *T {
	if w.mu.TryLock() {
		if time.Since(w.checked) >= recheckEvery {
			w.refresh()
		}
		w.mu.Unlock()
	}
	return w.value.Load()
}

// reload looks at the files now, and reports a failure even if it is not new.
func (w *watched[T]) reload() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.warned = ""
	w.refresh()
}

func (w *watched[T]) refresh() {
	changed, err := w.load()
	if err == nil {
		w.warned = ""
	} else if err.Error() != w.warned {
		w.warned = err.Error()
		w.log.Warn("keeping the earlier contents of a changed file", "file", w.files[0], "error", err)
	}
	if changed {
		w.log.Info("reloaded", "file", w.files[0])
	}
}

func (w *watched[T]) load() (changed bool, err error) {
	w.checked = time.Now()
	contents := make([]string, len(w.files))
	for i, file := range w.files {
		// A pipe can be read only once: after that it seems empty, or blocks.
		if info, err := os.Stat(file); w.contents != nil && err == nil && !info.Mode().IsRegular() {
			contents[i] = w.contents[i]
		} else if contents[i], err = textfile.Read(file, maxFileBytes); err != nil {
			return false, err
		}
	}
	if slices.Equal(contents, w.contents) {
		return false, nil
	}
	value, err := w.parse(contents)
	if err != nil {
		return false, err
	}
	w.contents = contents
	w.value.Store(value)
	return true, nil
}
