package redis

import (
	"maps"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// subscriptionBytes is charged for each channel or pattern, beside its name and shards.
	subscriptionBytes, shardBytes = 256, 24
	// Every event is matched against every pattern, so those are bounded.
	maxPatterns, maxPatternBytes = 128, 1 << 10
)

// A subscriber is what a connection has subscribed to. The notifier's lock guards it.
type subscriber struct {
	conn   *conn
	token  string
	caller admin.Caller
	// subscriptions has the channels, and then the patterns.
	subscriptions [2]map[string]*subscription
	// pending is the messages that have yet to go to the outbox. They wait while held is set,
	// so that none lands in the middle of a reply.
	pending writer
	held    bool
}

// The two sorts of subscription.
const (
	toChannel = iota
	toPattern
)

var sortPrefixes = [...]string{toChannel: "", toPattern: "p"}

type subscription struct {
	subscriber *subscriber
	name       []byte
	cost       int
	// since is where each shard's history ended when it was made, in the order of their IDs.
	since []feed.Place
}

func (s *subscriber) count() int {
	if s == nil {
		return 0
	}
	return len(s.subscriptions[toChannel]) + len(s.subscriptions[toPattern])
}

// inSubscribedMode reports whether the connection takes only a few commands, as in Redis.
func (c *conn) inSubscribedMode() bool { return !c.w.resp3 && c.subscriber.count() > 0 }

func checkSubscribedMode(name string) error {
	if strings.HasSuffix(name, "subscribe") || name == "ping" || name == "quit" {
		return nil
	}
	return replyError("ERR Can't execute '" + name + "': only (P)SUBSCRIBE / (P)UNSUBSCRIBE / PING / QUIT are allowed in this context")
}

func (c *conn) pingSubscribed(args [][]byte) error {
	if len(args) > 2 {
		return wrongArity("ping")
	}
	c.w.array(2)
	c.w.strings("pong")
	c.w.bulk(slices.Concat(args[1:]...))
	return nil
}

func subscribe(sort int) runner {
	return func(c *conn, args [][]byte) error {
		names := args[1:]
		if err := c.checkSubscriptions(sort, names); err != nil {
			return err
		}
		ctx, cancel := c.request()
		defer cancel()
		n, err := c.notifier.enter(ctx)
		if err != nil {
			return err
		}
		defer n.leave()
		// The host's one watch may be a little behind, so the writes from before are left out here.
		heads, err := c.keys.FeedHeads(ctx, feed.Range{})
		if err != nil {
			return err
		}
		var since feed.Cursor
		for _, head := range heads {
			since.Set(head.Place)
		}
		return c.addSubscriptions(n, sort, names, since.Places)
	}
}

func (c *conn) checkSubscriptions(sort int, names [][]byte) error {
	patterns := len(names)
	if c.subscriber != nil {
		patterns += len(c.subscriber.subscriptions[toPattern])
	}
	for _, name := range names {
		switch {
		case sort == toPattern && (patterns > maxPatterns || len(name) > maxPatternBytes):
			return replyError("ERR a connection may have 128 patterns, of 1 KiB each")
		case len(name) > len(keyspacePrefix)+ops.MaxKeyBytes:
			return ops.ErrKeyTooLarge
		}
	}
	return nil
}

func (c *conn) addSubscriptions(n *notifications, sort int, names [][]byte, since []feed.Place) error {
	c.notifier.mu.Lock()
	defer c.notifier.mu.Unlock()
	if n.err != nil {
		return n.err
	}
	if c.subscriber == nil {
		c.subscriber = &subscriber{conn: c, held: true, subscriptions: [2]map[string]*subscription{{}, {}}}
	}
	s := c.subscriber
	if s.count() == 0 {
		s.token, s.caller = c.token, c.caller
	}
	s.pending.resp3 = c.w.resp3
	for _, name := range names {
		if s.subscriptions[sort][string(name)] == nil {
			cost := subscriptionBytes + 3*len(name) + shardBytes*len(since)
			if !c.client.Take(cost) {
				return errOverBudget
			}
			sub := &subscription{subscriber: s, name: slices.Clone(name), cost: cost, since: since}
			s.subscriptions[sort][string(name)] = sub
			n.add(sort, sub)
		}
		c.w.push(3)
		c.w.strings(sortPrefixes[sort]+"subscribe", string(name))
		c.w.integer(int64(s.count()))
	}
	return nil
}

func unsubscribe(sort int) runner {
	return func(c *conn, args [][]byte) error {
		c.notifier.mu.Lock()
		defer c.notifier.mu.Unlock()
		var names []string
		for _, name := range args[1:] {
			names = append(names, string(name))
		}
		if s := c.subscriber; s != nil {
			c.w.buf, s.pending.buf = append(c.w.buf, s.pending.buf...), nil
			if len(names) == 0 {
				names = slices.Sorted(maps.Keys(s.subscriptions[sort]))
			}
		}
		for i := range max(len(names), 1) {
			c.w.push(3)
			if c.w.strings(sortPrefixes[sort] + "unsubscribe"); len(names) == 0 {
				c.w.null()
			} else {
				c.removeSubscription(sort, names[i])
				c.w.strings(names[i])
			}
			c.w.integer(int64(c.subscriber.count()))
		}
		return nil
	}
}

// removeSubscription needs the notifier's lock.
func (c *conn) removeSubscription(sort int, name string) {
	if s := c.subscriber; s != nil && s.subscriptions[sort][name] != nil {
		sub := s.subscriptions[sort][name]
		delete(s.subscriptions[sort], name)
		c.client.Give(sub.cost)
		c.notifier.remove(sort, sub)
	}
}

func (c *conn) unsubscribeAll() {
	if c.subscriber == nil {
		return
	}
	c.notifier.mu.Lock()
	defer c.notifier.mu.Unlock()
	for sort, subscriptions := range c.subscriber.subscriptions {
		for name := range subscriptions {
			c.removeSubscription(sort, name)
		}
	}
}

// holdMessages is set while the connection answers commands.
func (c *conn) holdMessages(held bool) {
	if s := c.subscriber; s != nil {
		c.notifier.mu.Lock()
		defer c.notifier.mu.Unlock()
		if s.token != c.token {
			s.token, s.caller = c.token, c.caller
		}
		s.held, s.pending.resp3 = held, c.w.resp3
		s.deliver()
	}
}
