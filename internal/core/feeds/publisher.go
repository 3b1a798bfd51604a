package feeds

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxQueueBytes bounds what waits to be pushed to one host. Past it that host reads the history.
	maxQueueBytes = 4 << 20
	// A subscriber that is silent for so many election timeouts is forgotten.
	silentTimeouts = 6
	// A push weighs one for each page and for each KiB. After one of over lightWeight, the next
	// waits in proportion. So under load the pushes are few and large, and a lone event leaves at once.
	lightWeight              = 4
	pausePerWeight, maxPause = 500 * time.Microsecond, 15 * time.Millisecond
)

// A Publisher pushes the new events of the shards that this host leads to the hosts that watch them.
//
// A push is a list of shard IDs, each with a page after its length. An empty page says that the
// subscriber may have missed events. One is sent whenever this host starts pushing a shard's
// events to it, so that its read covers all that came before.
type Publisher struct {
	hub *Hub
	// anyWatched spares the lock while no shard is watched.
	anyWatched atomic.Bool

	mu          sync.Mutex
	shards      map[shard.ID]*published
	subscribers map[shard.HostID]*subscriber
}

// published is a shard that some host watches. This host need not have a replica.
type published struct {
	leading     bool
	subscribers []*subscriber
}

type subscriber struct {
	host   shard.HostID
	shards map[shard.ID]bool
	expiry *time.Timer
	queue  []byte
	pages  int
	// missed are the shards whose pages did not fit in the queue.
	missed map[shard.ID]bool
	// failed reports that a push may have been lost since the subscriber was last told so.
	failed, sending bool
}

func newPublisher(h *Hub) *Publisher {
	return &Publisher{hub: h, shards: map[shard.ID]*published{}, subscribers: map[shard.HostID]*subscriber{}}
}

// Publish takes what a replica's feed has gained. It does not wait.
func (p *Publisher) Publish(id shard.ID, f shard.Feed) {
	page := f.TakeFeed(p.isWanted(id))
	if page == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.shards[id]; s != nil {
		for _, to := range s.subscribers {
			p.enqueue(to, id, page)
		}
	}
}

func (p *Publisher) isWanted(id shard.ID) bool {
	if !p.anyWatched.Load() {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.shards[id]
	return s != nil && s.leading
}

// SetLeading says that this host has begun to lead a shard, or does not lead it.
func (p *Publisher) SetLeading(id shard.ID, leading bool) {
	if !p.anyWatched.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.shards[id]; s != nil {
		if s.leading = leading; leading {
			for _, to := range s.subscribers {
				p.enqueue(to, id, nil)
			}
		}
	}
}

// ServeSubscribe takes all the shards that a host watches. The reply says whether a push to it
// has failed, and which of the shards this host leads.
func (p *Publisher) ServeSubscribe(_ context.Context, from shard.HostID, request []byte) ([]byte, error) {
	ids, err := decodeIDs(request)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hub.life.Err() != nil {
		return nil, shard.ErrClosed
	}
	to := p.subscriber(from)
	reply := []byte{0}
	if to.failed {
		reply[0], to.failed = 1, false
	}
	for id := range to.shards {
		to.shards[id] = false
	}
	for _, id := range ids {
		if _, known := to.shards[id]; !known {
			p.add(to, id)
		}
		if to.shards[id] = true; p.shards[id].leading {
			reply = binary.AppendUvarint(reply, uint64(id))
		}
	}
	for id, wanted := range to.shards {
		if !wanted {
			p.remove(to, id)
		}
	}
	return reply, nil
}

func decodeIDs(data []byte) (ids []shard.ID, err error) {
	c := cursor.New(data)
	for c.More() {
		ids = append(ids, shard.ID(c.Uint()))
	}
	return ids, c.Err()
}

func (p *Publisher) subscriber(host shard.HostID) *subscriber {
	life := silentTimeouts * p.hub.config.ElectionTimeout
	s := p.subscribers[host]
	if s != nil {
		s.expiry.Reset(life)
		return s
	}
	s = &subscriber{host: host, shards: map[shard.ID]bool{}, missed: map[shard.ID]bool{}}
	s.expiry = time.AfterFunc(life, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.drop(s)
	})
	p.subscribers[host] = s
	return s
}

func (p *Publisher) add(to *subscriber, id shard.ID) {
	s := p.shards[id]
	if s == nil {
		s = new(published)
		p.shards[id] = s
		p.anyWatched.Store(true)
		p.hub.config.ReportLeading(id)
	}
	if s.subscribers = append(s.subscribers, to); s.leading {
		p.enqueue(to, id, nil)
	}
}

func (p *Publisher) remove(to *subscriber, id shard.ID) {
	delete(to.shards, id)
	s := p.shards[id]
	if s.subscribers = slices.DeleteFunc(s.subscribers, func(o *subscriber) bool { return o == to }); len(s.subscribers) == 0 {
		delete(p.shards, id)
		p.anyWatched.Store(len(p.shards) > 0)
	}
}

func (p *Publisher) drop(s *subscriber) {
	s.expiry.Stop()
	for id := range s.shards {
		p.remove(s, id)
	}
	if p.subscribers[s.host] == s {
		delete(p.subscribers, s.host)
	}
}

func (p *Publisher) dropSubscribers() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.subscribers {
		p.drop(s)
	}
}

func (p *Publisher) enqueue(to *subscriber, id shard.ID, page []byte) {
	if page == nil || len(to.queue)+len(page) > maxQueueBytes {
		to.missed[id] = true
	} else {
		to.queue, to.pages = appendPage(to.queue, id, page), to.pages+1
	}
	if !to.sending {
		to.sending = true
		p.hub.work.Go(func() { p.send(to) })
	}
}

func appendPage(b []byte, id shard.ID, page []byte) []byte {
	return append(binary.AppendUvarint(binary.AppendUvarint(b, uint64(id)), uint64(len(page))), page...)
}

// send pushes until the queue is empty, one call at a time.
func (p *Publisher) send(to *subscriber) {
	for failed := false; ; {
		push, weight := p.takeQueue(to, failed)
		if len(push) == 0 {
			return
		}
		if failed = p.hub.call(to.host, PushCall, push, nil) != nil; failed {
			backoff.Sleep(p.hub.life, p.hub.config.ElectionTimeout/10)
		} else if weight > lightWeight && len(push) < maxQueueBytes/4 {
			backoff.Sleep(p.hub.life, min(time.Duration(weight)*pausePerWeight, maxPause))
		}
	}
}

func (p *Publisher) takeQueue(to *subscriber, lastFailed bool) (push []byte, weight int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	push, weight = to.queue, to.pages+len(to.queue)>>10
	for id := range to.missed {
		push = appendPage(push, id, nil)
	}
	clear(to.missed)
	to.queue, to.pages, to.sending, to.failed = nil, 0, len(push) > 0, to.failed || lastFailed
	if weight > lightWeight { // the next is likely to be as large
		to.queue = make([]byte, 0, min(len(push)+len(push)/4, maxQueueBytes))
	}
	return push, weight
}
