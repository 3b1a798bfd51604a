package feed

import (
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	// A log stops once it has recorded twice its limit and graceBytes with no renewal. A
	// watching host renews it after half its limit, so a shard that nobody writes to needs none.
	graceBytes = 16 << 20
	// maxLimitBytes keeps those sums in range.
	maxLimitBytes = 1 << 50
	pooledBytes   = 256 << 10
	// logFormat begins an encoded log, and is also the format of the history's bytes.
	logFormat = 1
)

// buffers hold the events of one turn, so that a shard keeps none between its turns.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

// A Log does the bookkeeping of a history whose bytes its state machine stores, as one on disk
// does. The history is the bytes from one offset to another of a stream that only grows.
//
// The state machine stores what [Log.Unsaved] returns, and the encoded Log, in the same atomic
// write as its other changes. Its snapshot holds the encoded Log and just the bytes within
// [Log.Bounds]. The zero value records nothing.
type Log struct {
	// limit is zero while the log does not record.
	limit, oldest, renewed uint64
	head                   feedfmt.Position

	// fresh is the bytes that the host has yet to take, which follow the position taken.
	// The first saved of them have been stored.
	fresh []byte
	// buffer is where fresh goes back to, if it is from the pool.
	buffer *[]byte
	taken  feedfmt.Position
	saved  int
	// interrupted reports that the log has started or stopped since the host last took any.
	interrupted bool
}

// State is what a state machine tells its watchers about itself.
type State struct {
	// Generation is that of the range of keys that it owns, if it is in a key space.
	Generation uint64
}

// Recording reports whether events are kept. While they are not, it is cheaper not to make them.
func (l *Log) Recording() bool { return l.limit != 0 }

// Bounds returns the offsets at which the history starts and ends. The bytes before may be deleted.
func (l *Log) Bounds() (oldest, head uint64) { return l.oldest, l.head.Offset }

// Head returns the position after the last event.
func (l *Log) Head() Position { return Position(l.head) }

// checkOf hashes a command's place and time. The time tells apart two commands that have the
// same place, as they can after writes were lost with a quorum.
func checkOf(at shard.Stamp) uint32 {
	return mix(max(at.Number, at.Index), uint64(at.Time.UnixMicro()))
}

func mix(a, b uint64) uint32 {
	h := (a*0x9e3779b97f4a7c15 ^ b) * 0xff51afd7ed558ccd
	return uint32((h ^ h>>33) * 0xc4ceb9fe1a85ec53 >> 32)
}

// Apply implements [shard.Feed.ApplyFeed]: it reports whether a command is the host's own, and if
// so starts or renews the recording.
func (l *Log) Apply(command []byte, at shard.Stamp) (ok bool) {
	limit := feedfmt.DecodeRecordCommand(command)
	if limit == 0 {
		return false
	}
	if !l.Recording() {
		l.start(feedfmt.Position{Offset: l.head.Offset + feedfmt.CheckBytes, Check: checkOf(at)})
	}
	l.limit, l.renewed = min(limit, maxLimitBytes), l.head.Offset
	return true
}

func (l *Log) start(at feedfmt.Position) {
	*l = Log{oldest: at.Offset - feedfmt.CheckBytes, renewed: at.Offset, head: at, interrupted: true}
	l.fresh = feedfmt.AppendCheck(nil, at.Check)
}

// Stop ends the history, so that every cursor gets an [ErrCursorLost]. Call it when the state
// changes in a way that no events describe. The next watcher starts a new history.
func (l *Log) Stop() {
	if l.Recording() {
		*l = Log{oldest: l.head.Offset, head: l.head, interrupted: true}
	}
}

// Emit records an event about a key. Its value is head followed by tail, which spares a caller
// that puts a header before a value from copying it. Either may be nil.
func (l *Log) Emit(at shard.Stamp, key, head, tail []byte) {
	l.add(feedfmt.Keyed, key, head, tail, checkOf(at))
}

// EmitToAll records an event that every watcher gets, whatever its keys.
func (l *Log) EmitToAll(at shard.Stamp, value []byte) {
	l.add(feedfmt.ForAll, nil, value, nil, checkOf(at))
}

// Split records that a child takes the last of the shard's keys, and returns the child's log.
// The events before it stay here, and watchers read them before they turn to the child.
func (l *Log) Split(child router.Range) (childLog Log) {
	id := binary.AppendUvarint(nil, uint64(child.Shard))
	l.add(feedfmt.Split, []byte(child.Start), id, []byte(child.End), mix(uint64(child.Shard), uint64(l.head.Check)))
	if l.Recording() {
		childLog.start(l.head)
		childLog.limit = l.limit
	}
	return childLog
}

// add trims and stops only between commands, so the latest is kept whole, however large.
func (l *Log) add(kind feedfmt.Kind, key, head, tail []byte, check uint32) {
	if check != l.head.Check && l.Recording() {
		if l.head.Offset-l.renewed > 2*l.limit+graceBytes {
			l.Stop()
		} else if keep := l.limit + feedfmt.CheckBytes; l.head.Offset-l.oldest > keep {
			l.oldest = l.head.Offset - keep
		}
	}
	if !l.Recording() {
		return
	}
	before := len(l.fresh)
	if before == 0 {
		l.taken, l.buffer = l.head, buffers.Get().(*[]byte)
		l.fresh = *l.buffer
	}
	l.fresh = feedfmt.AppendRecord(l.fresh, kind, key, head, tail, check)
	l.head = feedfmt.Position{Offset: l.head.Offset + uint64(len(l.fresh)-before), Check: check}
}

// Unsaved returns the bytes that the history has gained since the last call. They end at its head,
// and are valid until the next Take.
func (l *Log) Unsaved() []byte {
	data := l.fresh[l.saved:]
	l.saved = len(l.fresh)
	return data
}

// UnsavedBytes returns the size of what Unsaved would return.
func (l *Log) UnsavedBytes() int { return len(l.fresh) - l.saved }

// Take implements [shard.Feed.TakeFeed]: it returns, if it is wanted, what the history has gained
// since the last call. Store what [Log.Unsaved] has before you call it.
func (l *Log) Take(wanted bool, state State) (page []byte) {
	if wanted && (len(l.fresh) > 0 || l.interrupted) {
		p := feedfmt.Page{Status: l.status(state), Lost: l.interrupted}
		if !l.interrupted {
			p.Start, p.End, p.Records = l.taken, l.head, l.fresh
		}
		page = p.Encode()
	}
	if l.buffer != nil && cap(l.fresh) <= pooledBytes {
		*l.buffer = l.fresh[:0]
		buffers.Put(l.buffer)
	}
	l.fresh, l.buffer, l.saved, l.interrupted = nil, nil, 0, false
	return page
}

func (l *Log) status(state State) feedfmt.Status {
	return feedfmt.Status{Head: l.head, Limit: l.limit, Renewed: l.renewed, Generation: state.Generation}
}

// Append appends the encoded log, which is the same on every replica.
func (l *Log) Append(b []byte) []byte {
	b = append(b, logFormat)
	for _, n := range [...]uint64{l.limit, l.oldest, l.renewed, l.head.Offset, uint64(l.head.Check)} {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

// Decode replaces the log by the one that data begins with, and returns the rest of data. It
// refuses the format of a later release.
func (l *Log) Decode(data []byte) (rest []byte, err error) {
	c := cursor.New(data)
	if format := c.Uint(); format > logFormat {
		return nil, fmt.Errorf("a history of events has format %d, and this release reads %d", format, logFormat)
	} else if format == 0 {
		c.Fail(cursor.ErrMalformed)
	}
	*l = Log{limit: c.Uint(), oldest: c.Uint(), renewed: c.Uint(), head: feedfmt.Position{Offset: c.Uint(), Check: uint32(c.Uint())}}
	if c.Err() != nil || max(l.oldest, l.renewed) > l.head.Offset || l.limit > maxLimitBytes {
		*l = Log{}
		return nil, fmt.Errorf("the state of a feed: %w", cursor.ErrMalformed)
	}
	return c.Rest(), nil
}
