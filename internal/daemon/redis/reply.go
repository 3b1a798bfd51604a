package redis

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A writer encodes replies in a connection's version of the protocol.
type writer struct {
	buf   []byte
	resp3 bool
}

func (w *writer) number(kind byte, n int64) {
	w.buf = append(strconv.AppendInt(append(w.buf, kind), n, 10), "\r\n"...)
}

func (w *writer) line(kind byte, s string) {
	w.buf = append(append(append(w.buf, kind), s...), "\r\n"...)
}

func (w *writer) status(s string) { w.line('+', s) }
func (w *writer) ok()             { w.status("OK") }
func (w *writer) integer(n int64) { w.number(':', n) }
func (w *writer) array(n int)     { w.number('*', int64(n)) }

func (w *writer) flag(set bool) {
	if set {
		w.integer(1)
	} else {
		w.integer(0)
	}
}

func (w *writer) bulk(b []byte) {
	w.number('$', int64(len(b)))
	w.buf = append(append(slices.Grow(w.buf, len(b)+len("\r\n")), b...), "\r\n"...)
}

func (w *writer) strings(all ...string) {
	for _, s := range all {
		w.bulk([]byte(s))
	}
}

// either writes what RESP3 has a type for, and RESP2 does not.
func (w *writer) either(kind3 byte, n int, kind2 byte, n2 int) {
	if w.resp3 {
		w.number(kind3, int64(n))
	} else {
		w.number(kind2, int64(n2))
	}
}

func (w *writer) pairs(n int) { w.either('%', n, '*', 2*n) }
func (w *writer) push(n int)  { w.either('>', n, '*', n) }
func (w *writer) set(n int)   { w.either('~', n, '*', n) }

func (w *writer) null()      { w.nothing('$') }
func (w *writer) nullArray() { w.nothing('*') }

func (w *writer) nothing(kind byte) {
	if w.resp3 {
		w.line('_', "")
	} else {
		w.number(kind, -1)
	}
}

// text writes lines that are meant for people too.
func (w *writer) text(s string) {
	if w.resp3 {
		s = "txt:" + s
	}
	w.either('=', len(s), '$', len(s))
	w.buf = append(append(w.buf, s...), "\r\n"...)
}

// oneLine keeps a client's own words, quoted in an error, from ending the reply.
var oneLine = strings.NewReplacer("\r", " ", "\n", " ")

func (w *writer) fail(err error) { w.line('-', oneLine.Replace(errorText(err))) }

// A replyError is sent as it is. It starts with its code.
type replyError string

func (e replyError) Error() string { return string(e) }

const (
	errSyntax     replyError = "ERR syntax error"
	errNotInteger replyError = "ERR value is not an integer or out of range"
	errCrossSlot  replyError = "CROSSSLOT Keys in request don't hash to the same slot"
	errOverBudget replyError = "ERR not executed: the host's memory for requests is in use"
)

var refusalReplies = map[ops.Refusal]replyError{
	ops.ErrCrossSlot:     errCrossSlot,
	ops.ErrNotInteger:    errNotInteger,
	ops.ErrOverflow:      "ERR increment or decrement would overflow",
	ops.ErrNotNumber:     "ERR value is not a valid float",
	ops.ErrNotFinite:     "ERR increment would produce NaN or Infinity",
	ops.ErrValueTooLarge: "ERR string exceeds maximum allowed size (proto-max-bulk-len)",
}

// errorText never gives TRYAGAIN, CLUSTERDOWN or LOADING, even to a command that
// certainly did not run. Clients answer those by resending, some of them the
// whole pipeline, of which other commands may have run.
func errorText(err error) string {
	if e, ok := errors.AsType[replyError](err); ok {
		return string(e)
	}
	if errors.Is(err, shard.ErrOutcomeUnknown) {
		return "ERR outcome unknown, the command may have taken effect: " + err.Error()
	}
	if errors.Is(err, admission.ErrNoMemory) {
		return string(errOverBudget)
	}
	if errors.Is(err, ops.ErrLowDisk) {
		return "OOM not executed: " + err.Error()
	}
	if refusal, ok := errors.AsType[ops.Refusal](err); ok && refusalReplies[refusal] != "" {
		return string(refusalReplies[refusal])
	}
	return "ERR not executed: " + err.Error()
}

// excerpt shortens a client's word for an error.
func excerpt(word []byte) string { return string(word[:min(len(word), 128)]) }
