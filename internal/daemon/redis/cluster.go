package redis

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/kv/ops"
)

var clusterCommands = map[string]subcommand{
	"slots":  describing(clusterSlots),
	"shards": describing(clusterShards),
	"nodes":  describing(clusterNodes),
	"info":   describing(clusterInfo),
	"myid":   describing(func(w *writer, t *topology) { w.strings(t.self.name()) }),
	"keyslot": {3, func(c *conn, args [][]byte) error {
		c.w.integer(int64(ops.Slot(args[2])))
		return nil
	}},
}

func describing(write func(*writer, *topology)) subcommand {
	return subcommand{2, func(c *conn, _ [][]byte) error {
		t, err := c.topology()
		if err == nil {
			write(&c.w, t)
		}
		return err
	}}
}

// owners returns the nodes that have slots.
func (t *topology) owners() []*node {
	return slices.DeleteFunc(slices.Clone(t.nodes), func(n *node) bool { return len(n.slots) == 0 })
}

func clusterSlots(w *writer, t *topology) {
	type run struct {
		slotRange
		owner *node
	}
	var runs []run
	for _, n := range t.nodes {
		for _, r := range n.slots {
			runs = append(runs, run{r, n})
		}
	}
	slices.SortFunc(runs, func(a, b run) int { return a.first - b.first })
	w.array(len(runs))
	for _, r := range runs {
		w.array(3)
		w.integer(int64(r.first))
		w.integer(int64(r.last))
		w.array(4)
		w.strings(r.owner.machine)
		w.integer(r.owner.port)
		w.strings(r.owner.name())
		w.pairs(0)
	}
}

func clusterShards(w *writer, t *topology) {
	w.array(len(t.nodes))
	for _, n := range t.nodes {
		w.pairs(2)
		w.strings("slots")
		w.array(2 * len(n.slots))
		for _, r := range n.slots {
			w.integer(int64(r.first))
			w.integer(int64(r.last))
		}
		w.strings("nodes")
		w.array(1)
		if t.tls { // port stays, for clients that know only that
			w.pairs(8)
			w.strings("tls-port")
			w.integer(n.port)
		} else {
			w.pairs(7)
		}
		w.strings("id", n.name(), "port")
		w.integer(n.port)
		w.strings("ip", n.machine, "endpoint", n.machine, "role", "master", "replication-offset")
		w.integer(0)
		w.strings("health", "online")
	}
}

func clusterNodes(w *writer, t *topology) {
	var b strings.Builder
	for _, n := range t.nodes {
		flags := "master"
		if n == t.self {
			flags = "myself,master"
		}
		fmt.Fprintf(&b, "%s %s@0 %s - 0 0 0 connected", n.name(), n.addr(), flags)
		for _, r := range n.slots {
			if fmt.Fprint(&b, " ", r.first); r.last > r.first {
				fmt.Fprint(&b, "-", r.last)
			}
		}
		b.WriteByte('\n')
	}
	w.text(b.String())
}

// clusterInfo gives the state as ok while any slot works, as does a Redis that
// does not require full coverage: clients refuse to start otherwise.
func clusterInfo(w *writer, t *topology) {
	state := "ok"
	if t.failing == ops.Slots {
		state = "fail"
	}
	w.text(lines("cluster_state:"+state, fmt.Sprint("cluster_slots_assigned:", ops.Slots),
		fmt.Sprint("cluster_slots_ok:", ops.Slots-t.failing), "cluster_slots_pfail:0", fmt.Sprint("cluster_slots_fail:", t.failing),
		fmt.Sprint("cluster_known_nodes:", len(t.nodes)), fmt.Sprint("cluster_size:", len(t.owners())),
		"cluster_current_epoch:0", "cluster_my_epoch:0"))
}
