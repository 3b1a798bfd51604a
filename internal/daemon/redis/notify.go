package redis

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	keyspacePrefix, keyeventPrefix = "__keyspace@0__:", "__keyevent@0__:"
	// maxUnreadBytes is how far a subscriber may fall behind before it is disconnected.
	maxUnreadBytes = 32 << 20
	// tokenInterval is how often the tokens of subscribers are looked at while no key changes.
	tokenInterval = time.Second
)

// A notifier turns the store's changes into keyspace notifications. One watch serves all of the
// host's subscribers, and runs only while there are any.
type notifier struct {
	server *Server
	// starting is held while a watch is started.
	starting chan struct{}

	mu      sync.Mutex
	running *notifications
}

// notifications is one watch, and its subscriptions.
type notifications struct {
	*notifier
	stop context.CancelFunc
	// users counts the subscriptions, and the commands that are about to add some.
	users       int
	channels    map[string]map[*subscription]bool
	patterns    map[*subscription]bool
	subscribers map[*subscriber]int
	err         error
}

// enter returns the running watch, which lasts until leave is called.
func (nr *notifier) enter(ctx context.Context) (*notifications, error) {
	select {
	case nr.starting <- struct{}{}:
		defer func() { <-nr.starting }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	nr.mu.Lock()
	if n := nr.running; n != nil {
		defer nr.mu.Unlock()
		n.users++
		return n, nil
	}
	nr.mu.Unlock()
	w, err := nr.server.Store.Watch(ctx, ops.WatchRequest{KeysOnly: true})
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(nr.server.reading)
	n := &notifications{
		notifier: nr, stop: stop, users: 1,
		channels: map[string]map[*subscription]bool{}, patterns: map[*subscription]bool{}, subscribers: map[*subscriber]int{},
	}
	nr.mu.Lock()
	defer nr.mu.Unlock()
	nr.running = n
	nr.server.work.Go(func() { n.run(life, w) })
	nr.server.work.Go(func() { n.checkTokens(life) })
	return n, nil
}

func (n *notifications) leave() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.release()
}

func (n *notifications) release() {
	if n.users--; n.users == 0 {
		n.end(context.Canceled)
	}
}

// end disconnects the subscribers, which is how Redis clients learn that they may have missed messages.
func (n *notifications) end(err error) {
	if n.stop(); n.err != nil {
		return
	}
	n.err, n.running = err, nil
	for s := range n.subscribers {
		s.disconnect("ERR notifications have ended: " + err.Error())
	}
}

func (n *notifications) add(sort int, sub *subscription) {
	n.users++
	n.subscribers[sub.subscriber]++
	if sort == toPattern {
		n.patterns[sub] = true
		return
	}
	if n.channels[string(sub.name)] == nil {
		n.channels[string(sub.name)] = map[*subscription]bool{}
	}
	n.channels[string(sub.name)][sub] = true
}

// remove does nothing to a subscription whose watch has ended.
func (nr *notifier) remove(sort int, sub *subscription) {
	n := nr.running
	if n == nil || !n.patterns[sub] && !n.channels[string(sub.name)][sub] {
		return
	}
	if sort == toPattern {
		delete(n.patterns, sub)
	} else if delete(n.channels[string(sub.name)], sub); len(n.channels[string(sub.name)]) == 0 {
		delete(n.channels, string(sub.name))
	}
	if n.subscribers[sub.subscriber]--; n.subscribers[sub.subscriber] == 0 {
		delete(n.subscribers, sub.subscriber)
	}
	n.release()
}

func (n *notifications) run(ctx context.Context, w *kv.Watch) {
	defer w.Close()
	var changes ops.Changes
	for err := error(nil); err == nil; {
		changes, err = w.Next(ctx, changes.Events)
		n.mu.Lock()
		if errors.Is(err, context.Canceled) {
			n.end(shard.ErrClosed)
		} else if err != nil {
			n.end(err)
		} else {
			n.publish(&changes)
		}
		n.mu.Unlock()
		clear(changes.Events)
	}
}

func (n *notifications) checkTokens(ctx context.Context) {
	ticker := time.NewTicker(tokenInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		n.mu.Lock()
		for s := range n.subscribers {
			s.checkToken()
		}
		n.mu.Unlock()
	}
}

var eventNames = map[ops.Kind]string{
	ops.Put: "set", ops.Increment: "incrby", ops.IncrementFloat: "incrbyfloat", ops.Append: "append", ops.SetRange: "setrange",
	ops.SetBit: "setbit", ops.ClearBit: "setbit", ops.Copy: "copy_to", ops.Expire: "expire",
}

// namesOf returns what Redis calls a change. It has no name for a flush.
func namesOf(e *ops.Event) []string {
	switch {
	case e.Type == ops.EventDelete:
		return []string{"del"}
	case e.Type == ops.EventExpire:
		return []string{"expired"}
	case e.Type != ops.EventPut:
		return nil
	case e.Op == ops.Put && e.Expires != 0:
		return []string{"set", "expire"}
	case e.Op == ops.Expire && e.Expires == 0:
		return []string{"persist"}
	}
	return []string{cmp.Or(eventNames[e.Op], "set")}
}

func (n *notifications) publish(changes *ops.Changes) {
	touched := map[*subscriber]bool{}
	var channel []byte
	for i := range changes.Events {
		e := &changes.Events[i]
		at := feed.Place{Shard: changes.Step.End.Shard, Position: e.Position}
		for _, name := range namesOf(e) {
			channel = append(append(channel[:0], keyspacePrefix...), e.Key...)
			n.send(e.Key, channel, []byte(name), at, touched)
			channel = append(append(channel[:0], keyeventPrefix...), name...)
			n.send(e.Key, channel, e.Key, at, touched)
		}
	}
	for s := range touched {
		s.checkToken()
		s.deliver()
	}
}

func (n *notifications) send(key, channel, message []byte, at feed.Place, touched map[*subscriber]bool) {
	write := func(sub *subscription, words ...string) {
		s := sub.subscriber
		i, found := slices.BinarySearchFunc(sub.since, at.Shard, func(p feed.Place, id shard.ID) int { return cmp.Compare(p.Shard, id) })
		if found && at.Offset <= sub.since[i].Offset || len(s.pending.buf) > maxUnreadBytes || !s.caller.Allows(admin.Read, key) {
			return
		}
		touched[s] = true
		s.pending.push(len(words) + 2)
		s.pending.strings(words...)
		s.pending.bulk(channel)
		s.pending.bulk(message)
	}
	for sub := range n.channels[string(channel)] {
		write(sub, "message")
	}
	for sub := range n.patterns {
		if matches(sub.name, channel) {
			write(sub, "pmessage", string(sub.name))
		}
	}
}

// deliver never waits, so a subscriber that does not read delays nobody.
func (s *subscriber) deliver() {
	switch size := len(s.pending.buf); {
	case size == 0 || s.held && size <= maxUnreadBytes:
	case size > maxUnreadBytes || !s.conn.outbox.offer(s.pending.buf, maxUnreadBytes):
		s.disconnect("ERR the client has fallen too far behind its notifications")
	default:
		s.pending.buf = nil
	}
}

func (s *subscriber) disconnect(reason string) {
	var w writer
	if w.fail(replyError(reason)); !s.held {
		s.conn.outbox.offer(w.buf, maxUnreadBytes)
	}
	s.pending.buf = nil
	s.conn.outbox.cutOff()
}
