package clustersim

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

// checkTimeout bounds the search for an order of one key's calls, in real time.
const checkTimeout = time.Minute

// never is the end of a call whose outcome is unknown. It may take effect at any later
// time, and last of all is as good as not at all.
const never = math.MaxInt64 / 2

type callKind string

const (
	// A read is a Get, or one key's share of a page of a scan.
	callRead    callKind = "read"
	callPut     callKind = "put"
	callGuarded callKind = "put if the version is"
	callAppend  callKind = "append"
	callExpire  callKind = "expire"
	callDelete  callKind = "delete"
	// An erasure is one key's share of a flush or of deleting a range. It has no result.
	callErase callKind = "erase"
)

// A call is a request on one key, and its outcome.
type call struct {
	kind  callKind
	value string
	guard uint64
	ttl   int64
	// began and ended are in Unix milliseconds, as expiries are.
	began, ended int64

	found, refused bool
	// The key's state after the call. A scan may leave out the value, or all three.
	hasValue, hasVersion bool
	got                  string
	version              uint64
	expires              int64
}

func (c call) known() bool { return c.ended != never }

// A keyState is the model of one key.
type keyState struct {
	exists bool
	value  string
	// version is zero after a write with an unknown outcome, until a call shows it.
	// highest is the highest version that the key is known to have had.
	version, highest uint64
	// The expiry lies between earliest and latest, which are zero if there is none.
	earliest, latest int64
}

// step returns the states that a key may be in after a call, and none if the call's
// outcome is impossible. A key that expires during the call may be seen either way.
func (s keyState) step(c call) (next []keyState) {
	if s.latest == 0 || s.latest > c.began {
		if after, ok := s.apply(c); ok {
			next = append(next, after)
		}
	}
	if s.latest != 0 && s.earliest <= c.ended {
		if after, ok := s.absent().apply(c); ok {
			next = append(next, after)
		}
	}
	return next
}

func (s keyState) absent() keyState { return keyState{highest: s.highest} }

func (s keyState) apply(c call) (after keyState, possible bool) {
	blind := c.kind == callPut || c.kind == callGuarded || c.kind == callErase
	if c.known() && !blind && c.found != s.exists {
		return s, false
	}
	switch c.kind {
	case callRead:
	case callDelete, callErase:
		s = s.absent()
	case callGuarded:
		if holds := s.version == c.guard && s.exists == (c.guard != 0); !holds || c.refused {
			return s, !holds && (c.refused || !c.known())
		}
		fallthrough
	case callPut:
		s = keyState{exists: true, value: c.value, highest: s.highest}.expiring(c)
	case callAppend:
		s.exists, s.value, s.version = true, s.value+c.value, 0
	case callExpire:
		if s.exists {
			s.version = 0
			s = s.expiring(c)
		}
	}
	return s.learn(c)
}

func (s keyState) expiring(c call) keyState {
	if c.ttl != 0 {
		s.earliest, s.latest = c.began+c.ttl, c.ended+c.ttl
	}
	return s
}

// learn checks what a call showed of the key, and narrows the state to it.
func (s keyState) learn(c call) (after keyState, possible bool) {
	switch {
	case c.hasValue && c.got != s.value:
		return s, false
	case !c.hasVersion:
		return s, true
	case !s.exists:
		return s, c.version == 0
	}
	possible = (c.version == s.version || s.version == 0) && (s.version != 0 || c.version > s.highest) &&
		s.earliest <= c.expires && c.expires <= s.latest
	s.version, s.highest, s.earliest, s.latest = c.version, c.version, c.expires, c.expires
	return s, possible
}

var model = (&porcupine.NondeterministicModel{
	Init: func() []any { return []any{keyState{}} },
	Step: func(state, input, _ any) (next []any) {
		for _, s := range state.(keyState).step(input.(call)) {
			next = append(next, s)
		}
		return next
	},
}).ToModel()

// A history is every call on every key. Many calls share an instant of simulated time,
// so a counter gives their order.
type history struct {
	mu    sync.Mutex
	clock int64
	byKey map[string][]porcupine.Operation
}

// A moment is the start of a request.
type moment struct{ order, millis int64 }

func (h *history) now() moment {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	return moment{h.clock, time.Now().UnixMilli()}
}

// add records a call that has just ended.
func (h *history) add(key string, c call, began moment, known bool) {
	ended := h.now()
	if !known {
		ended = moment{never, never}
	}
	c.began, c.ended = began.millis, ended.millis
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byKey == nil {
		h.byKey = map[string][]porcupine.Operation{}
	}
	h.byKey[key] = append(h.byKey[key], porcupine.Operation{Input: c, Call: began.order, Return: ended.order})
}

func (h *history) check() error {
	for _, key := range slices.Sorted(maps.Keys(h.byKey)) {
		verdict := porcupine.CheckOperationsTimeout(model, withoutUnseenAppends(h.byKey[key]), checkTimeout)
		if verdict == porcupine.Ok {
			continue
		}
		var calls strings.Builder
		for _, op := range h.byKey[key] {
			c := op.Input.(call)
			c.value, c.got = abridged(c.value), abridged(c.got)
			fmt.Fprintf(&calls, "\n%+v", c)
		}
		return fmt.Errorf("linearizability: the history of %q is %s:%s", key, verdict, calls.String())
	}
	return nil
}

// withoutUnseenAppends leaves out the appends with an unknown outcome that no call has shown,
// each of which would multiply the search. If every call shows the whole value, such an append
// explains nothing, and may as well come last.
func withoutUnseenAppends(all []porcupine.Operation) []porcupine.Operation {
	var shown strings.Builder
	for _, op := range all {
		if c := op.Input.(call); c.hasVersion || c.known() && c.kind != callErase && !c.hasValue {
			return all
		} else if c.known() {
			shown.WriteString(c.got)
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(op porcupine.Operation) bool {
		c := op.Input.(call)
		return c.kind == callAppend && !c.known() && !strings.Contains(shown.String(), c.value)
	})
}

func abridged(value string) string {
	if len(value) > 40 {
		return value[:20] + "…" + value[len(value)-20:]
	}
	return value
}
