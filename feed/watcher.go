package feed

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"iter"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

// An Event is what a state machine emitted. Watchers share its bytes, so do not change them.
type Event struct {
	// Key and Value are as they were emitted.
	Key, Value []byte
	// ToAll reports that the event is for every watcher, and has no key.
	ToAll bool
	// Place is just after the event.
	Place Place
}

// A Batch is the next events of one shard. It may have none, and only move the cursor.
type Batch struct {
	// Events are in order. Watchers share the slice, so do not change it.
	Events []Event
	// End is where the watcher now is.
	End Place
	// Partial reports that the batch ends among the events of one command, which happens only
	// if those have over 4 MiB. The rest are in the next batch.
	Partial bool
	// Child, unless zero, was split off at End, and is watched from there on.
	Child shard.ID
	// Last reports that the shard has split off all the keys that are watched.
	Last bool
	// CaughtUp is set once, when the watcher has had all the events from before it began.
	CaughtUp bool
}

// A Range is the keys from Start up to End, which it leaves out. An empty End is no bound.
type Range struct{ Start, End string }

// Key returns the range of one key.
func Key(key string) Range { return Range{key, key + "\x00"} }

// Prefix returns the range of the keys that start with a prefix.
func Prefix(prefix string) Range {
	for end := []byte(prefix); len(end) > 0; end = end[:len(end)-1] {
		if end[len(end)-1]++; end[len(end)-1] != 0 {
			return Range{prefix, string(end)}
		}
	}
	return Range{Start: prefix}
}

// Options say what to watch. The zero value is every event from now on.
type Options struct {
	// Keys leaves out the events about other keys.
	Keys Range
	// Routes, unless nil, is the keys by which the shards are found, in a key space whose events
	// have keys of another sort, as when it is divided by hashes of those. The default is Keys.
	Routes *Range
	// Space is the kind of the key space that is watched, or empty for one shard. The Watch methods
	// of shards, names and key spaces set it, so only a caller of [Options.NewCursor] needs to.
	Space string
	// After, unless it is the zero Cursor, is where an earlier watch of the same keys had come to.
	After Cursor
	// Wake, unless nil, is called whenever [Watcher.Poll] may have something new, so that one
	// goroutine can serve many watchers. It must not wait, or call the watcher.
	Wake func()
}

// Routed returns the keys by which the shards are found.
func (o *Options) Routed() Range {
	if o.Routes != nil {
		return *o.Routes
	}
	return o.Keys
}

// NewCursor returns a cursor with no places, for a watch with these options in a cluster. It is for
// a caller that finds the places by itself, such as those of a state that it has read.
func (o *Options) NewCursor(cluster uint64) Cursor {
	// Callers store cursors, so what is hashed can never change.
	var scope []byte
	for _, part := range [...]string{o.Space, o.Keys.Start, o.Keys.End, o.Routed().Start, o.Routed().End} {
		scope = append(binary.AppendUvarint(scope, uint64(len(part))), part...)
	}
	return Cursor{Cluster: cluster, Scope: crc32.ChecksumIEEE(scope)}
}

// A Head is the end of a shard's history at some instant.
type Head struct {
	Place
	// State is the state machine's at that instant.
	State State
}

// A Watcher follows the events of some shards, and of those that are split off them. It has no
// goroutine and no queue, so one that is not read takes no more memory and delays nobody. One
// goroutine at a time may use it, but any may call Close.
//
// An error ends it, unless that is only the end of a call's context. After any error but
// [ErrCursorLost], a new watcher can go on from its cursor, on this host or another. When a shard
// has no quorum within this host's reach, the error comes in about five election timeouts.
//
// Later releases may add methods, so a Watcher of your own must embed one.
type Watcher interface {
	feedfmt.Sealed

	// Events yields each event once, those of a key in order and those of a command together.
	// An error is the last thing that it yields.
	Events(ctx context.Context) iter.Seq2[Event, error]
	// Cursor returns the place after what was last yielded or returned.
	Cursor() Cursor
	// Next waits for a batch.
	Next(ctx context.Context) (Batch, error)
	// Poll returns a batch if this host has one in memory.
	Poll() (b Batch, ok bool, err error)
	// Behind reports, after Poll has found nothing, that Next would read a shard's history and
	// not wait for a write.
	Behind() bool
	// Close ends the watch.
	Close()
}
