package snapshotstream

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/rafthost/raft-host/internal/base/backoff"
)

// MaxHeaderBytes is the longest header that a transfer can carry.
const MaxHeaderBytes = 1 << 20

// Causes for which a transfer ends. Test for them with [errors.Is].
var (
	// ErrAborted means that the sender gave the transfer up.
	ErrAborted = errors.New("snapshot aborted by the sender")
	// ErrRejected means that the receiver ended the transfer. The error's text
	// carries its reason, such as the error of its handler.
	ErrRejected = errors.New("snapshot rejected by the receiver")
	// ErrTimeout means that the peer was gone, or the transfer stood still, for too long.
	ErrTimeout = errors.New("snapshot timed out")
	// ErrCorrupt means that bytes failed a checksum or the digest, or broke the protocol.
	ErrCorrupt = errors.New("snapshot stream corrupt")
	// ErrClosed means that the Receiver or Writer can no longer be used.
	ErrClosed = errors.New("snapshot stream closed")
)

// Config holds the limits of a [Sender] or a [Receiver]. The zero value is
// ready to use, and the two sides need not agree.
type Config struct {
	// BytesPerSecond bounds all transfers together, counted before
	// compression. The default is 48 MiB. A negative rate means no bound.
	BytesPerSecond int64

	// Concurrency bounds the transfers under way; others wait. The default is 4.
	Concurrency int

	// Compress makes a Sender compress each chunk that shrinks. A Receiver
	// accepts both kinds.
	Compress bool

	// ResumeTimeout is how long a transfer outlives its connection, waiting
	// for a new one. The default is 15 seconds.
	ResumeTimeout time.Duration

	// StallTimeout is how long a transfer may stand still: waiting for its
	// turn at the receiver, for the next 64 KiB to be written or read, or for
	// the handler to return. The default is 5 minutes.
	StallTimeout time.Duration
}

func (c Config) withDefaults() Config {
	c.BytesPerSecond = cmp.Or(c.BytesPerSecond, 48<<20)
	c.Concurrency = cmp.Or(max(c.Concurrency, 0), 4)
	c.ResumeTimeout = cmp.Or(max(c.ResumeTimeout, 0), 15*time.Second)
	c.StallTimeout = cmp.Or(max(c.StallTimeout, 0), 5*time.Minute)
	return c
}

// limiter allows a burst that makes up for a late timer, yet is over too soon
// to delay other traffic.
func (c Config) limiter() *rate.Limiter {
	if c.BytesPerSecond < 0 {
		return rate.NewLimiter(rate.Inf, 0)
	}
	return rate.NewLimiter(rate.Limit(c.BytesPerSecond), int(max(2*chunkBytes, min(c.BytesPerSecond/200, math.MaxInt32))))
}

// pace waits for the limiter, and reports false if ctx ends first. Unlike
// Limiter.WaitN it does not give up ahead of a deadline.
func pace(ctx context.Context, limiter *rate.Limiter, bytes int) bool {
	reservation := limiter.ReserveN(time.Now(), bytes)
	if delay := reservation.Delay(); delay > 0 && !backoff.SleepUnless(ctx, delay, nil) {
		reservation.Cancel()
	}
	return ctx.Err() == nil
}
