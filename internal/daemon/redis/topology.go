package redis

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// surveyTimeout keeps a silent host from holding up a client.
	surveyTimeout = 2 * time.Second
	// redirectAge is the oldest survey by which a client is redirected.
	redirectAge = 250 * time.Millisecond
)

// A topology is the cluster as Redis clients are told it. Every live host that
// serves Redis is a master, of the slots of the shards that it leads. There are
// no replicas, because clients take a node to be one or the other.
type topology struct {
	began time.Time
	nodes []*node
	self  *node
	// leaders lacks the shards whose leader is unknown or does not serve Redis.
	leaders map[shard.ID]*node
	// failing counts the slots that have no quorum.
	failing int
	// tls says that the hosts serve TLS, as this one does.
	tls bool
}

type node struct {
	id      shard.HostID
	machine string
	port    int64
	slots   []slotRange
}

func (n *node) name() string { return fmt.Sprintf("%040x", uint64(n.id)) }

// addr has no brackets around an IPv6 address, as in Redis.
func (n *node) addr() string { return fmt.Sprint(n.machine, ":", n.port) }

func (n *node) own(first, last int) {
	if i := len(n.slots) - 1; i >= 0 && n.slots[i].last == first-1 {
		n.slots[i].last = last
	} else {
		n.slots = append(n.slots, slotRange{first, last})
	}
}

// liveNodes lists the hosts that a client could reach, without their slots.
func (s *Server) liveNodes() (nodes []*node) {
	h := s.Cluster.Host()
	for _, m := range h.Members() {
		machine, service, _ := net.SplitHostPort(m.Labels[Label])
		if port, err := strconv.ParseInt(service, 10, 64); err == nil && (m.Live || m.ID == h.ID()) {
			nodes = append(nodes, &node{id: m.ID, machine: machine, port: port})
		}
	}
	return nodes
}

// findNode returns the first of the hosts that is among the nodes, or nil.
func findNode(nodes []*node, ids ...shard.HostID) *node {
	for _, id := range ids {
		if i := slices.IndexFunc(nodes, func(n *node) bool { return n.id == id }); i >= 0 {
			return nodes[i]
		}
	}
	return nil
}

// A surveyor lets the clients that ask together share one survey.
type surveyor struct {
	mu     sync.Mutex
	latest *topology
}

func (s *Server) topology() (*topology, error) {
	ctx, cancel := s.request()
	defer cancel()
	return s.surveyAfter(ctx, time.Now())
}

func (s *Server) surveyAfter(ctx context.Context, oldest time.Time) (*topology, error) {
	if _, err := s.shardMap(ctx); err != nil {
		return nil, err
	}
	s.surveyor.mu.Lock()
	defer s.surveyor.mu.Unlock()
	if t := s.surveyor.latest; t != nil && t.began.After(oldest) {
		return t, nil
	}
	t, err := s.survey(ctx)
	if err == nil {
		s.surveyor.latest = t
	}
	return t, err
}

func (s *Server) survey(ctx context.Context) (*topology, error) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	t := &topology{began: time.Now(), leaders: map[shard.ID]*node{}, tls: s.Policy.TLS() != nil}
	shards, err := s.Cluster.Shards(ctx)
	if err != nil {
		return nil, err
	}
	t.nodes = s.liveNodes()
	if t.self = findNode(t.nodes, s.Cluster.Host().ID()); t.self == nil {
		return nil, replyError("ERR this host's Redis address has no port number")
	}
	for _, status := range shards {
		if status.Kind != kv.Kind {
			continue
		}
		// Clients need an owner for every slot, and any host can forward.
		owner := findNode(t.nodes, status.Status.Leader)
		if owner != nil {
			t.leaders[status.Range.Shard] = owner
		} else if owner = findNode(t.nodes, status.Range.Hosts...); owner == nil {
			owner = t.nodes[0]
		}
		first, last := ops.SlotSpan(status.Range.Start, status.Range.End)
		if owner.own(first, last); !status.HasQuorum() {
			t.failing += last - first + 1
		}
	}
	return t, nil
}

// leaderElsewhere returns the Redis address of a shard's leader, if that is
// another live host. In any doubt it returns nothing, and the host forwards.
func (s *Server) leaderElsewhere(ctx context.Context, id shard.ID) string {
	var leader *node
	self := s.Cluster.Host().ID()
	if known := s.Leaders.Of(id); known == self {
		return ""
	} else if known != 0 {
		leader = findNode(s.liveNodes(), known)
	} else if t, err := s.surveyAfter(ctx, time.Now().Add(-redirectAge)); err == nil {
		leader = t.leaders[id]
	}
	if leader == nil || leader.id == self {
		return ""
	}
	return leader.addr()
}

func moved(slot int, to string) error { return replyError(fmt.Sprint("MOVED ", slot, " ", to)) }
