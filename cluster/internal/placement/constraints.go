package placement

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// satisfyConstraints gives one group the right hosts, size and zones.
func (p *planner) satisfyConstraints(g *group) {
	if g.Frozen {
		return
	}
	resizable := !g.Pinned && !p.in.EvacuateOnly
	p.shed(g)
	if !resizable {
		return
	}
	for len(g.voters) > max(g.Size, 1) {
		p.swap(g, p.worstVoter(g), noHost, Resize)
	}
	for len(g.voters) < g.Size {
		to := p.bestHost(g, noHost)
		if to == noHost {
			break
		}
		p.swap(g, noHost, to, Resize)
	}
	for p.movable(g) {
		from := p.worstVoter(g)
		inZone := p.inZone(g, from, from)
		if inZone == 0 || from == g.pinnedLeader {
			break
		}
		to := p.bestHost(g, from)
		if to == noHost || p.inZone(g, from, to) >= inZone {
			break
		}
		p.swap(g, from, to, Zones)
	}
}

// shed takes a group off the hosts that give up their replicas. Those that are down come
// first, since a live one still counts towards the replication factor.
func (p *planner) shed(g *group) {
	stranded := 0 // voters that are down, and for which there is no other place
	for _, live := range []bool{false, true} {
		for _, v := range slices.Clone(g.voters) {
			h := p.hosts[v]
			if h.Mode < Evacuate || h.Live != live {
				continue
			}
			to := p.bestHost(g, v)
			spare := live && len(g.voters)-stranded > p.in.Replicas
			if to != noHost || len(g.voters) > 1 && (h.Mode == Drop || spare) {
				p.swap(g, v, to, Replace)
			} else if !live {
				stranded++
			}
		}
	}
}

// movable reports whether a group may be moved for the sake of balance. One with
// a voter down has no failure to spare for that.
func (p *planner) movable(g *group) bool {
	return !g.Frozen && !g.Pinned && !slices.ContainsFunc(g.voters, func(v int) bool { return !p.hosts[v].Live })
}

// inZone counts the group's voters, but for one, in a host's zone.
func (p *planner) inZone(g *group, except, host int) (n int) {
	for _, v := range g.voters {
		if v != except && p.zone[v] == p.zone[host] {
			n++
		}
	}
	return n
}

// bestHost returns the lightest host of the least crowded zones, to take the
// place of a voter or of none. Ties go a different way for each shard.
func (p *planner) bestHost(g *group, leaving int) int {
	best, bestInZone := noHost, 0
	n := len(p.hosts)
	for i, h := 0, int(uint64(g.ID)%uint64(n)); i < n; i, h = i+1, h+1 {
		if h == n {
			h = 0
		}
		if best != noHost && bestInZone == 0 && p.load[h] >= p.load[best] || !p.hosts[h].Accepts() || slices.Contains(g.voters, h) {
			continue
		}
		if inZone := p.inZone(g, leaving, h); best == noHost || cmp.Or(inZone-bestInZone, p.load[h]-p.load[best]) < 0 {
			best, bestInZone = h, inZone
		}
	}
	return best
}

// worstVoter returns the voter that the group can best do without.
func (p *planner) worstVoter(g *group) int {
	rank := func(v int) int {
		switch {
		case !p.hosts[v].Live || p.hosts[v].Mode >= Evacuate:
			return 2
		case v == g.pinnedLeader:
			return 0
		}
		return 1
	}
	return slices.MaxFunc(g.voters, func(a, b int) int {
		return cmp.Or(rank(a)-rank(b), p.inZone(g, a, a)-p.inZone(g, b, b), p.load[a]-p.load[b])
	})
}

// swap replaces a voter. Either side can be noHost.
func (p *planner) swap(g *group, from, to int, reason Reason) {
	if from != noHost {
		g.voters = slices.DeleteFunc(g.voters, func(v int) bool { return v == from })
		p.load[from]--
	}
	if to != noHost {
		g.voters = append(g.voters, to)
		p.load[to]++
	}
	g.reason = min(g.reason, reason)
}

// lighten moves a group's replicas to lighter hosts, as far as zones allow.
func (p *planner) lighten(g *group) {
	for again := p.movable(g); again; {
		again = false
		for _, from := range slices.Clone(g.voters) {
			if to := p.bestHost(g, from); to != noHost && p.load[to] <= p.load[from]-2 && p.inZone(g, from, to) <= p.inZone(g, from, from) {
				p.swap(g, from, to, Replicas)
				again = true
			}
		}
	}
}

// Choose returns the voters of new shards, in the order of their IDs, and adds them to
// load, which has the replicas on each of the hosts. Each of ties decides between equal
// hosts for one shard. A shard gets size voters, or as many as there are hosts that are not
// evacuated. Those that are full or down are taken last, and Choose returns nil if
// so many are down that a shard would have no quorum.
func Choose(hosts []Host, load []int, size int, ties []uint64) [][]shard.HostID {
	p := newPlanner(Input{Hosts: hosts})
	p.load = load
	// Each round lets more hosts accept.
	rounds := [3][]Host{hosts, slices.Clone(hosts), slices.Clone(hosts)}
	for i, h := range hosts {
		if h.Mode == Full {
			rounds[1][i].Mode, rounds[2][i].Mode = Accept, Accept
		}
		rounds[2][i].Live = true
	}
	chosen := make([][]shard.HostID, len(ties))
	for i, tie := range ties {
		g := &group{Shard: &Shard{ID: shard.ID(tie)}}
		for _, p.hosts = range rounds {
			for len(g.voters) < size {
				to := p.bestHost(g, noHost)
				if to == noHost {
					break
				}
				p.swap(g, noHost, to, Resize)
			}
		}
		side := shard.Side{Voters: len(g.voters)}
		for _, v := range g.voters {
			if chosen[i] = append(chosen[i], hosts[v].ID); hosts[v].Live {
				side.Reachable++
			}
		}
		if !side.HasMajority() {
			return nil
		}
		// A shard is first led by voter number id mod size, so one order spreads the leaders.
		slices.Sort(chosen[i])
	}
	return chosen
}
