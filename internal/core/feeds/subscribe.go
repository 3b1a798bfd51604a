package feeds

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

// subscriptions tells every host, twice in an election timeout, which shards this one watches.
// The replies say who leads them, which shows without waking a shard that no event is being missed.
type subscriptions struct {
	hub     *Hub
	running bool
	// added is notified when there is a new tail.
	added runq.Signal
	// calling has the hosts with a call in flight, and whether they are due another.
	calling map[shard.HostID]bool
	// unheard has the hosts whose last reply was lost, which may have told of a lost push.
	unheard map[shard.HostID]bool
}

func (s *subscriptions) init(h *Hub) {
	s.hub, s.added, s.calling, s.unheard = h, runq.NewSignal(), map[shard.HostID]bool{}, map[shard.HostID]bool{}
}

// noteTail is called, with the hub's lock, for each new tail.
func (s *subscriptions) noteTail() {
	if s.added.Notify(); !s.running {
		s.running = true
		s.hub.work.Go(s.run)
	}
}

func (s *subscriptions) run() {
	h := s.hub
	interval := h.config.ElectionTimeout / 2
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		ticked := false
		select {
		case <-h.life.Done():
			return
		case <-s.added:
		case <-ticker.C:
			ticked = true
		}
		hosts := h.config.Hosts()
		h.mu.Lock()
		for _, host := range hosts {
			s.call(host)
		}
		if now := time.Now(); ticked {
			for _, t := range h.tails {
				t.tick(now)
			}
		}
		tails := len(h.tails)
		s.running = tails > 0
		h.mu.Unlock()
		// A call costs in proportion to the tails, so with many they are added in groups.
		if tails == 0 || !backoff.Sleep(h.life, min(time.Duration(tails)*10*time.Microsecond, interval)) {
			return
		}
	}
}

// call needs the hub's lock.
func (s *subscriptions) call(host shard.HostID) {
	h := s.hub
	_, inFlight := s.calling[host]
	if s.calling[host] = inFlight; inFlight || h.life.Err() != nil {
		return
	}
	var request []byte
	for id := range h.tails {
		request = binary.AppendUvarint(request, uint64(id))
	}
	h.work.Go(func() {
		var reply []byte
		err := h.call(host, SubscribeCall, request, &reply)
		h.mu.Lock()
		defer h.mu.Unlock()
		if err == nil && len(reply) > 0 {
			s.confirm(reply[1:], reply[0] != 0 || s.unheard[host])
			delete(s.unheard, host)
		} else {
			s.unheard[host] = true
		}
		again := s.calling[host]
		if delete(s.calling, host); again {
			s.call(host)
		}
	})
}

func (s *subscriptions) confirm(shards []byte, missed bool) {
	led, _ := decodeIDs(shards) // a shard that is not confirmed is read
	now := time.Now()
	for _, id := range led {
		if t := s.hub.tails[id]; t != nil {
			if t.confirmed = now; missed {
				t.refresh()
			}
		}
	}
}

// call spares this host's own calls the mesh's copies and goroutines.
func (h *Hub) call(to shard.HostID, name string, request []byte, reply *[]byte) (err error) {
	var answer []byte
	switch {
	case to != h.config.Self:
		ctx, cancel := context.WithTimeout(h.life, 2*h.config.ElectionTimeout)
		defer cancel()
		answer, err = h.config.Call(ctx, to, name, request)
	case name == PushCall:
		answer, err = h.ServePush(h.life, to, request)
	default:
		answer, err = h.ServeSubscribe(h.life, to, request)
	}
	if reply != nil {
		*reply = answer
	}
	return err
}

// ServePush takes what a [Publisher] sends, and keeps the request.
func (h *Hub) ServePush(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := cursor.New(request)
	for c.More() {
		t, encoded := h.tails[shard.ID(c.Uint())], c.Bytes()
		if t == nil {
			continue
		}
		if page, err := feedfmt.DecodePage(encoded); err != nil || page.Lost {
			t.refresh()
		} else {
			t.offer(page)
		}
	}
	return nil, c.Err()
}
