package campaign

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
)

var (
	errNotLinearizable = errors.New("the history is not linearizable")
	errUndecided       = errors.New("the checker ran out of time")
)

// A history is what the clients saw, and what was done to the cluster meanwhile.
// It is safe for concurrent use.
type history struct {
	start time.Time

	mu    sync.Mutex
	byKey map[string][]porcupine.Operation
	notes []porcupine.Annotation
	tally tally
}

func newHistory() *history {
	return &history{start: time.Now(), byKey: map[string][]porcupine.Operation{}, tally: tally{}}
}

func (h *history) now() int64 { return int64(time.Since(h.start)) }

func (h *history) count(what string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.tally[what]++
}

// add records an operation that has just ended.
func (h *history) add(client int, began int64, in request, out reply) {
	op := porcupine.Operation{ClientId: client, Input: in, Call: began, Output: out, Return: h.now()}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.byKey[in.key] = append(h.byKey[in.key], op)
}

// note records something for the drawing and the journal, that has just ended.
func (h *history) note(tag string, began int64, text string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.notes = append(h.notes, porcupine.Annotation{Tag: tag, Start: began, End: h.now(), Description: text})
}

func (h *history) keys() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Sorted(maps.Keys(h.byKey))
}

// journal lists the notes, by the clock that the hosts' logs use.
func (h *history) journal() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	var lines []string
	for _, n := range h.notes {
		lines = append(lines, fmt.Sprintf("%s for %v: %s\n", h.start.Add(time.Duration(n.Start)).Format("2006-01-02T15:04:05.000"),
			time.Duration(n.End-n.Start).Round(time.Millisecond), n.Description))
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

// check draws the first key that it cannot show to be linearizable into dir.
// The clients must have stopped.
func (h *history) check(dir string, patience time.Duration) error {
	end := h.now()
	for _, key := range h.keys() {
		ops := h.byKey[key]
		for i := range ops {
			if ops[i].Output.(reply).unknown {
				ops[i].Return = end
			}
		}
		result, info := porcupine.CheckOperationsVerbose(model, ops, patience)
		if result == porcupine.Ok {
			continue
		}
		cause := errNotLinearizable
		if result == porcupine.Unknown {
			cause = errUndecided
		}
		info.AddAnnotations(h.notes)
		path := filepath.Join(dir, drawing)
		return errors.Join(fmt.Errorf("%w: see %s in %s", cause, key, path), porcupine.VisualizePath(model, info, path))
	}
	return nil
}

const drawing = "history.html"

// A tally counts faults by name, and operations by verb or else by their fate.
type tally map[string]int

const (
	unknownWrites = "unknown outcome"
	failures      = "failed"
	transactions  = "transaction"
	exports       = "export"
)

// minPerSecond is how many operations of each verb must succeed, on average.
// A healthy cluster gives the rarest about ten.
const minPerSecond = 0.5

// enough keeps a campaign from passing because little happened in it.
func (t tally) enough(faults []string, length time.Duration) error {
	var errs []error
	for _, fault := range faults {
		if t[fault] == 0 {
			errs = append(errs, fmt.Errorf("no %s happened", fault))
		}
	}
	if t[exports] == 0 && length >= time.Minute {
		errs = append(errs, errors.New("no export succeeded"))
	}
	for _, v := range append(verbs, transactions) {
		if got, want := t[string(v)], int(minPerSecond*length.Seconds()); got < want {
			errs = append(errs, fmt.Errorf("too few operations succeeded: %d of kind %q, and %d are needed", got, v, want))
		}
	}
	return errors.Join(errs...)
}

func (t tally) String() string {
	var parts []string
	for _, what := range slices.Sorted(maps.Keys(t)) {
		parts = append(parts, fmt.Sprint(what, " ", t[what]))
	}
	return strings.Join(parts, ", ")
}

func TestCheckerTellsSoundHistoriesFromFaultyOnes(t *testing.T) {
	type op struct {
		in  request
		out reply
	}
	get := func(value int64, version uint64) op {
		return op{request{verb: read}, reply{value: value, version: version}}
	}
	add := func(out reply) op { return op{request{verb: increment, n: 1}, out} }
	put := func(ifVersion uint64, out reply) op { return op{request{verb: swap, n: 50, ifVersion: ifVersion}, out} }
	del, first, unknown := op{in: request{verb: remove}}, add(reply{value: 1, version: 5}), reply{unknown: true}
	for name, c := range map[string]struct {
		ops  []op
		want error
	}{
		"each verb":                   {[]op{get(0, 0), first, put(4, reply{refused: true, version: 5}), put(5, reply{version: 6}), get(50, 6), del, get(0, 0)}, nil},
		"an unknown write never runs": {[]op{first, add(unknown), get(1, 5)}, nil},
		"an unknown write runs late":  {[]op{first, put(5, unknown), get(1, 5), get(50, 9)}, nil},
		"an unknown write is undone":  {[]op{first, add(unknown), get(2, 6), get(1, 5)}, errNotLinearizable},
		"an unknown write runs twice": {[]op{first, add(unknown), get(3, 7)}, errNotLinearizable},
		"a stale read":                {[]op{first, add(reply{value: 2, version: 6}), get(1, 5)}, errNotLinearizable},
		"a lost write":                {[]op{first, get(0, 0)}, errNotLinearizable},
		"a condition is ignored":      {[]op{first, put(0, reply{version: 6})}, errNotLinearizable},
		"a condition fails wrongly":   {[]op{first, put(5, reply{refused: true, version: 5})}, errNotLinearizable},
		"a version repeats":           {[]op{first, del, first}, errNotLinearizable},
	} {
		h, dir := newHistory(), t.TempDir()
		for _, op := range c.ops {
			time.Sleep(time.Microsecond) // equal times would count as concurrent
			h.add(0, h.now(), op.in, op.out)
		}
		err := h.check(dir, time.Minute)
		if _, missing := os.Stat(filepath.Join(dir, drawing)); !errors.Is(err, c.want) || (missing == nil) != (err != nil) {
			t.Errorf("%s: got %v, want %v; the drawing: %v", name, err, c.want, missing)
		}
	}
}

func TestCheckerThatRunsOutOfTimeFails(t *testing.T) {
	h := newHistory()
	for i := range 60 { // every subset has a sum of its own, and none is negative
		h.add(i, 0, request{verb: increment, n: 1 << i}, reply{unknown: true})
	}
	h.add(0, h.now(), request{verb: read}, reply{value: -1, version: 1})
	if err := h.check(t.TempDir(), 10*time.Millisecond); !errors.Is(err, errUndecided) {
		t.Errorf("got %v", err)
	}
}

func TestTooLittleIsNotEnough(t *testing.T) {
	full, faults := tally{"kill": 1, exports: 1, transactions: 30}, []string{"kill"}
	for _, v := range verbs {
		full[string(v)] = 30
	}
	if err := full.enough(faults, time.Minute); err != nil {
		t.Error(err)
	}
	for what := range full {
		less := maps.Clone(full)
		if less[what]--; less.enough(faults, time.Minute) == nil {
			t.Errorf("%v is taken for enough", less)
		}
	}
}
