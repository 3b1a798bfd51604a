package redis

import (
	"bytes"
	"context"
	"errors"
	"os"
	"sync"
	"time"
)

const (
	// optionBytes is room for the short arguments that may follow a large one.
	optionBytes = 1 << 10
	// plannedArgumentBytes is charged for each argument of a command with over freeArguments.
	plannedArgumentBytes, freeArguments = 256, 8
	// watchAfter is how long a command waits before the end of the input counts as its
	// client having left. Until then, it may only have closed its side for writing.
	watchAfter = time.Second
)

// keep makes rest the input, with room after it.
func (c *conn) keep(rest []byte) {
	size := cap(c.input)
	filled := len(c.input) == size
	if len(rest) < len(c.input) {
		c.input = append(c.input[:0], rest...)
	}
	needed := max(c.parser.declared, len(rest))
	switch {
	case c.closing:
	case len(rest) == size:
		c.growForCommand()
	case size > minInputBytes && needed < minInputBytes && c.Admission.Crowded():
		c.shrinkInput(minInputBytes)
	case size > pipelineBytes && needed < pipelineBytes/2:
		c.shrinkInput(pipelineBytes)
	case filled && size < pipelineBytes && c.caller.Known() && c.client.TakeSpare(size):
		c.resize(2 * size)
	}
}

// growForCommand makes room for all that is known of a command that has filled the input.
// Many clients that each held part of a command could otherwise all be refused.
func (c *conn) growForCommand() {
	size := 2 * cap(c.input)
	if c.parser.declared > cap(c.input) && (c.parser.missing == 1 || c.parser.declared > size) {
		size = c.parser.declared + optionBytes
	}
	switch {
	case c.client.Await(c.reading, size-cap(c.input)):
		c.resize(size)
	case c.input[0] == '*':
		c.refuseCommand()
	default:
		c.hangUp(errOverBudget)
	}
}

// refuseCommand answers the command at the start of the input, and has the rest of it
// skipped. The connection stays open, since clients resend what a closed one had in flight.
func (c *conn) refuseCommand() {
	const nameBytes = 2*maxHeaderBytes + len("WATCH\r\n")
	c.refuseForMemory(bytes.Contains(bytes.ToUpper(c.input[:nameBytes]), []byte("\nWATCH\r")))
	c.skipped = skipper{args: c.parser.missing}
	c.input = append(c.input[:0], c.input[c.parser.checked:]...)
	c.parser = parser{}
	c.consume()
}

// refuseForMemory answers a command that will not be dispatched. A transaction must run
// neither without one of its commands, nor without the guards of a WATCH.
func (c *conn) refuseForMemory(isWatch bool) {
	c.multi.watchFailed = c.multi.watchFailed || isWatch
	c.enqueue(step{err: c.abortMulti(nil, errOverBudget)})
}

// dispatchCharged charges for a command with many arguments, since its operations and
// their results take many times its size. It returns what to give back once it has run.
func (c *conn) dispatchCharged(args [][]byte) (charged int) {
	if len(args) > freeArguments {
		if charged = len(args) * plannedArgumentBytes; !c.client.Take(charged) {
			c.refuseForMemory(is(args[0], "WATCH"))
			return 0
		}
	}
	c.dispatch(args)
	return charged
}

// A skipper passes over the rest of a command without holding it.
type skipper struct{ args, bytes int }

// skip returns the input after the command, or errIncomplete and what it could not yet pass.
func (s *skipper) skip(input []byte) (rest []byte, err error) {
	for {
		n := min(s.bytes, len(input))
		if s.bytes, input = s.bytes-n, input[n:]; s.bytes == 0 && s.args == 0 {
			return input, nil
		}
		length, size, err := header(input)
		if err != nil {
			return input, err
		}
		if input[0] != '$' || length < 0 || length > int64(userLimits.bytes) {
			return input, protocolError("invalid bulk length")
		}
		s.args, s.bytes = s.args-1, size+int(length)+len("\r\n")
	}
}

func (c *conn) shrinkInput(size int) {
	c.client.Give(cap(c.input) - size)
	c.resize(size)
}

func (c *conn) resize(size int) { c.input = append(make([]byte, 0, size), c.input...) }

// untilClientLeaves returns a context for a command that may wait long. Nothing else may
// read the socket until stop is called.
func (c *conn) untilClientLeaves(parent context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(parent)
	if len(c.readAhead) > 0 {
		return ctx, cancel
	}
	var deadline sync.Mutex // so that stop's is the last
	done := make(chan struct{})
	timer := time.AfterFunc(watchAfter, func() {
		defer close(done)
		deadline.Lock()
		watch := ctx.Err() == nil && c.socket.SetReadDeadline(time.Time{}) == nil
		deadline.Unlock()
		var next [1]byte
		if !watch {
			cancel()
		} else if n, err := c.socket.Read(next[:]); n > 0 {
			c.readAhead = next[:]
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			cancel()
		}
	})
	return ctx, func() {
		if cancel(); !timer.Stop() {
			deadline.Lock()
			_ = c.socket.SetReadDeadline(time.Now()) // if it fails, so has Read
			deadline.Unlock()
			<-done
		}
	}
}
