package placement

import (
	"math/rand/v2"
	"slices"
	"sort"
)

func (p *planner) evenReplicas() {
	l := newBalancer(p.load)
	for i := range p.groups {
		if g := &p.groups[i]; !g.Directory && p.movable(g) {
			for _, v := range g.voters {
				if v != g.pinnedLeader {
					l.held[v] = append(l.held[v], i)
				}
			}
		}
	}
	l.open = func(h int) bool { return p.hosts[h].Accepts() }
	l.candidates = func(int) []int { return l.order }
	l.allowed = func(i, from, to int) bool {
		g := &p.groups[i]
		return p.inZone(g, from, to) <= p.inZone(g, from, from) && !slices.Contains(g.voters, to)
	}
	l.moved = func(i, from, to int) {
		p.swap(&p.groups[i], from, to, Replicas)
		p.assignOrder(&p.groups[i])
	}
	l.balance()
}

func (p *planner) evenLeaders() {
	canLead := func(h int) bool { return p.hosts[h].Live && p.hosts[h].Mode < Evacuate }
	led := make([]int, len(p.hosts))
	var free []int
	for i := range p.groups {
		g := &p.groups[i]
		switch {
		case g.Directory:
			continue
		case g.Frozen:
		case slices.Contains(g.voters, g.pinnedLeader) && canLead(g.pinnedLeader):
			g.leader = g.pinnedLeader
		default:
			free = append(free, i)
		}
		if !slices.Contains(g.voters, g.leader) {
			g.leader = noHost
			continue
		}
		led[g.leader]++
	}
	for _, i := range free {
		g := &p.groups[i]
		if g.leader != noHost && p.hosts[g.leader].Mode < Evacuate {
			continue
		}
		for _, v := range g.voters {
			if canLead(v) && (g.leader == noHost || !canLead(g.leader) || led[v] < led[g.leader]-1) {
				if g.leader != noHost {
					led[g.leader]--
				}
				g.leader = v
				led[v]++
			}
		}
	}
	l := newBalancer(led)
	for _, i := range free {
		if leader := p.groups[i].leader; leader != noHost {
			l.held[leader] = append(l.held[leader], i)
		}
	}
	var voters []int
	l.open = canLead
	l.candidates = func(i int) []int {
		voters = append(voters[:0], p.groups[i].voters...)
		slices.SortFunc(voters, func(a, b int) int { return l.place[a] - l.place[b] })
		return voters
	}
	l.allowed = func(_, _, _ int) bool { return true }
	l.moved = func(i, _, to int) {
		p.groups[i].leader = to
		p.assignOrder(&p.groups[i])
	}
	l.balance()
}

// assignOrder keeps the steps in the order in which the balancer found them: chain by
// chain, and each from its light end. One link out of that order can make the
// layout worse, and if it is the only step taken, the next plan takes it back.
func (p *planner) assignOrder(g *group) {
	if g.turn == 0 {
		p.turns++
		g.turn = p.turns
	}
}

// A balancer evens out items, replicas or leaderships, over hosts.
//
// Single moves can leave hosts two apart: the heaviest may have nothing that the
// lightest can take. So it looks for a chain, in which each host hands one item
// to the next. Every chain lowers the sum of the loads' squares, so it ends.
type balancer struct {
	// open reports whether a host takes items at all, candidates lists the hosts
	// that might take one item, lightest first, and allowed has the last word.
	open       func(host int) bool
	candidates func(item int) []int
	allowed    func(item, from, to int) bool
	moved      func(item, from, to int)

	load  []int
	held  [][]int // each host's items that can move
	order []int   // hosts, lightest first
	place []int   // of each host in order

	search int
	seen   []int // the last search that reached each host
	via    []hop // how that search came
	stuck  []bool
}

type hop struct{ item, from int }

func newBalancer(load []int) *balancer {
	n := len(load)
	l := &balancer{
		load: slices.Clone(load), held: make([][]int, n), order: make([]int, n), place: make([]int, n),
		seen: make([]int, n), via: make([]hop, n), stuck: make([]bool, n),
	}
	for h := range l.order {
		l.order[h] = h
	}
	slices.SortStableFunc(l.order, func(a, b int) int { return load[a] - load[b] })
	for i, h := range l.order {
		l.place[h] = i
	}
	return l
}

func (l *balancer) balance() {
	// Hosts that gave up the same shards would form cliques, which fail together.
	for h, items := range l.held {
		rand.New(rand.NewPCG(uint64(h), 0)).Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	}
	for progress := true; progress; {
		progress = false
		clear(l.stuck)
		for from := l.heaviest(); from != noHost; from = l.heaviest() {
			progress = l.relieve(from) || progress
		}
	}
}

// heaviest returns the heaviest host that may yet be relieved, or noHost.
func (l *balancer) heaviest() int {
	lightest := slices.IndexFunc(l.order, func(h int) bool { return l.open(h) && !l.stuck[h] })
	for _, h := range slices.Backward(l.order) {
		if lightest < 0 || l.load[h] < l.load[l.order[lightest]]+2 {
			break
		}
		if !l.stuck[h] {
			return h
		}
	}
	return noHost
}

// relieve takes one item off a host by the shortest chain. If there is none, no
// host that the search reached has one either.
func (l *balancer) relieve(start int) bool {
	l.search++
	l.seen[start], l.via[start] = l.search, hop{noHost, noHost}
	reached := []int{start}
	for i := 0; i < len(reached); i++ {
		from := reached[i]
		for _, item := range l.held[from] {
			if l.onChain(item, from) {
				continue
			}
			for _, to := range l.candidates(item) {
				if l.seen[to] == l.search || l.stuck[to] || !l.open(to) || !l.allowed(item, from, to) {
					continue
				}
				l.seen[to], l.via[to] = l.search, hop{item, from}
				if l.load[to] <= l.load[start]-2 {
					l.shift(start, to)
					return true
				}
				reached = append(reached, to)
			}
		}
	}
	for _, h := range reached {
		l.stuck[h] = true
	}
	return false
}

// onChain keeps a shard from moving twice in a chain, where each move was
// allowed without regard to the other.
func (l *balancer) onChain(item, host int) bool {
	for h := l.via[host]; h.from != noHost; h = l.via[h.from] {
		if h.item == item {
			return true
		}
	}
	return false
}

func (l *balancer) shift(start, end int) {
	for to := end; to != start; to = l.via[to].from {
		h := l.via[to]
		items := l.held[h.from]
		items[slices.Index(items, h.item)] = items[len(items)-1]
		l.held[h.from], l.held[to] = items[:len(items)-1], append(l.held[to], h.item)
		l.moved(h.item, h.from, to)
	}
	// A host that goes to the edge of its equals stays in order when its load changes by one.
	l.reorder(start, l.firstWith(l.load[start]))
	l.load[start]--
	l.reorder(end, l.firstWith(l.load[end]+1)-1)
	l.load[end]++
}

func (l *balancer) firstWith(load int) int {
	return sort.Search(len(l.order), func(i int) bool { return l.load[l.order[i]] >= load })
}

func (l *balancer) reorder(host, place int) {
	other := l.order[place]
	l.order[place], l.order[l.place[host]] = host, other
	l.place[other], l.place[host] = l.place[host], place
}
