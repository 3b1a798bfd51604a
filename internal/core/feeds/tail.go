package feeds

import (
	"bytes"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

const (
	// tailPageBytes is how much of a history a tail asks for at once.
	tailPageBytes = 1 << 20
	// maxEarlyBytes bounds the pushes that a tail holds while it reads what came before them.
	maxEarlyBytes = 1 << 20
	// Idle watchers' cursors are moved up after progressInterval, or after this fraction of the
	// history, so that they do not grow too old while other keys are written.
	progressInterval, progressShare = 5 * time.Second, 8
)

// A tail follows the end of one shard's history for all of this host's watchers. The hub's lock
// guards it.
type tail struct {
	hub *Hub
	id  shard.ID
	// at is how far it has come. It is zero until a watcher has read where the history ends.
	at     feedfmt.Position
	recent recent
	parts  map[*part]struct{}
	idle   idleParts

	// confirmed is when the shard was last known to have a leader that this host can reach.
	confirmed time.Time
	// stale reports that the history must be read, and reading that a goroutine is at it.
	stale, reading, renewing bool
	early                    []feedfmt.Page
	earlyBytes               int
	// progress is where and when the idle parts were last moved up.
	progress     uint64
	progressTime time.Time
}

func (h *Hub) tailOf(id shard.ID) *tail {
	t := h.tails[id]
	if t == nil {
		t = &tail{hub: h, id: id, parts: map[*part]struct{}{}, confirmed: time.Now()}
		h.tails[id] = t
		h.subscriptions.noteTail()
	}
	return t
}

func (t *tail) started() bool { return t.at != feedfmt.Position{} }

// start takes the history's status from a read that began after the tail was made.
func (t *tail) start(status feedfmt.Status) {
	if t.started() {
		return
	}
	t.at, t.recent.start, t.progress, t.progressTime = status.Head, status.Head, status.Head.Offset, time.Now()
	t.noteStatus(status)
	if t.takeEarly(); t.stale {
		t.refresh()
	}
}

// offer takes a page that was pushed. It may repeat what the tail has, or follow a gap.
func (t *tail) offer(page feedfmt.Page) {
	switch {
	case t.started() && t.take(&page):
	case t.earlyBytes+len(page.Records) > maxEarlyBytes:
		t.refresh()
	default:
		page.Records = bytes.Clone(page.Records)
		t.early, t.earlyBytes = append(t.early, page), t.earlyBytes+len(page.Records)
		if t.started() && !t.reading {
			t.refresh()
		}
	}
}

func (t *tail) takeEarly() {
	for i := range t.early {
		t.stale = !t.take(&t.early[i]) || t.stale
	}
	t.early, t.earlyBytes = nil, 0
}

// take adds what is new in a page of whole commands. It reports false if that does not follow
// on from what the tail has.
func (t *tail) take(page *feedfmt.Page) bool {
	if page.End.Offset <= t.at.Offset {
		return true
	} else if page.Start.Offset > t.at.Offset {
		return false
	}
	if known := t.at.Offset - page.Start.Offset; known >= feedfmt.CheckBytes && known < uint64(len(page.Records)) {
		page.Start = feedfmt.Position{Offset: t.at.Offset, Check: feedfmt.CheckAt(page.Records[known-feedfmt.CheckBytes:])}
		page.Records = page.Records[known:]
	}
	if page.Start != t.at {
		return false
	}
	owned := false
	for t.at != page.End {
		r, size := feedfmt.NextRecord(page.Records, t.at.Offset)
		if size == 0 {
			return false
		}
		t.idle.wake(&r, t.at)
		// Events are kept only from the first that some watcher has yet to read. They are
		// copied, since a page shares its memory with those of other shards.
		if t.idle.count == len(t.parts) {
			t.recent.start = r.End
		} else if !owned {
			page.Records, owned = bytes.Clone(page.Records), true
			continue
		} else {
			t.hub.recentBytes += t.recent.add(t.id, &r, size)
		}
		t.at, page.Records = r.End, page.Records[size:]
	}
	t.hub.trimRecent()
	t.noteStatus(page.Status)
	return true
}

func (t *tail) noteStatus(s feedfmt.Status) {
	if t.at.Offset-t.progress > s.Limit/progressShare {
		t.reportProgress(time.Now())
	}
	if h := t.hub; needsRenewal(s) && !t.renewing && h.life.Err() == nil {
		t.renewing = true
		h.work.Go(func() {
			_ = h.renew(h.life, t.id) // the next page asks again
			h.mu.Lock()
			defer h.mu.Unlock()
			t.renewing = false
		})
	}
}

func (t *tail) reportProgress(now time.Time) {
	t.progress, t.progressTime = t.at.Offset, now
	t.idle.wakeAll(t.at)
}

// tick reads the history if no host has said lately that it leads the shard. The read finds a
// leader, or gets through by another way, or tells the watchers why not.
func (t *tail) tick(now time.Time) {
	if !t.reading && now.Sub(t.confirmed) > t.hub.config.ElectionTimeout*5/4 {
		t.refresh()
	}
	if t.at.Offset > t.progress && now.Sub(t.progressTime) >= progressInterval {
		t.reportProgress(now)
	}
}

// refresh has the tail read on to the history's end, in a read that begins after the call.
func (t *tail) refresh() {
	if t.stale = true; t.started() && !t.reading && t.hub.life.Err() == nil {
		t.reading = true
		t.hub.work.Go(t.read)
	}
}

func (t *tail) read() {
	h := t.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	for t.stale && t.started() && len(t.parts) > 0 {
		t.stale = false
		from := t.at
		h.mu.Unlock()
		page, err := t.readCommands(from)
		h.mu.Lock()
		switch {
		case err != nil:
			t.fail(fmt.Errorf("watching shard %d: %w", t.id, err))
		case page.Lost && t.at == from:
			t.restart()
		default:
			t.confirmed = time.Now()
			t.stale = page.Lost || !t.take(&page) || page.End != page.Head || t.stale
			t.takeEarly()
		}
	}
	t.reading = false
}

// readCommands returns a page that does not end within a command.
func (t *tail) readCommands(from feedfmt.Position) (all feedfmt.Page, err error) {
	all = feedfmt.Page{Start: from, End: from, Partial: true}
	for all.Partial && !all.Lost {
		page, err := t.hub.query(t.hub.life, t.id, feedfmt.Query{After: all.End, Bytes: tailPageBytes})
		if err != nil {
			return all, err
		}
		if len(all.Records) > 0 {
			page.Records = append(all.Records, page.Records...)
		}
		all = page
		all.Start = from
	}
	return all, nil
}

// restart is for a tail whose position is no longer in the history. Each part finds out for
// itself whether its own still is.
func (t *tail) restart() {
	t.idle.wakeAll(t.at)
	for p := range t.parts {
		p.verified = false
	}
	t.hub.recentBytes -= t.recent.clear(feedfmt.Position{})
	t.at, t.stale = feedfmt.Position{}, true
}

func (t *tail) fail(err error) {
	for p := range t.parts {
		p.watcher.end(err)
	}
}

// release frees what the tail no longer needs, after a part has gone idle or left.
func (t *tail) release() {
	if t.idle.count == len(t.parts) {
		t.hub.recentBytes -= t.recent.clear(t.at)
	}
	if len(t.parts) == 0 {
		delete(t.hub.tails, t.id)
	}
}
