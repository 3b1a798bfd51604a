package txncheck

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A graph has an edge from each transaction to those that must come after it. Beside transactions its
// nodes are moments, which stand in for the many edges that real time gives.
type graph map[int][]edge

type edge struct {
	to  int
	why string
}

func (g graph) add(from, to int, why string) {
	if from != to {
		g[from] = append(g[from], edge{to, why})
	}
}

// Check returns nil if there is one order of the transactions that explains every read, and in which
// each comes after all that had ended when it began.
func (h *History) Check() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.violation != nil {
		return h.violation
	}
	g, longest := graph{}, map[string]string{}
	for _, t := range h.txns {
		for key, list := range t.reads {
			if len(list) > len(longest[key]) {
				longest[key] = list
			}
		}
	}
	// A transaction that is known to have happened has an effect on all its lists.
	happened, writers := map[int]bool{}, map[string][]int{}
	for _, key := range slices.Sorted(maps.Keys(longest)) {
		for word := range strings.FieldsSeq(longest[key]) {
			n, err := strconv.Atoi(word)
			switch {
			case err != nil || n >= len(h.txns) || !slices.Contains(h.txns[n].appends, key):
				return fmt.Errorf("%s holds %q, which nobody appended", key, word)
			case h.txns[n].failed:
				return fmt.Errorf("%s holds %d, which was said to have failed", key, n)
			case slices.Contains(writers[key], n):
				return fmt.Errorf("%s holds %d twice", key, n)
			}
			if before := writers[key]; len(before) > 0 {
				g.add(before[len(before)-1], n, "is followed in "+key+" by")
			}
			happened[n], writers[key] = true, append(writers[key], n)
		}
	}
	// Those whose appends nobody has seen come after all that anybody has.
	unseen := map[string][]int{}
	for n, t := range h.txns {
		for _, key := range t.appends {
			if (happened[n] || t.reads != nil) && !slices.Contains(writers[key], n) {
				unseen[key] = append(unseen[key], n)
			}
		}
	}
	for n, t := range h.txns {
		for key, list := range t.reads {
			if !strings.HasPrefix(longest[key], list) {
				return fmt.Errorf("%d saw %s as %q, and another as %q", n, key, list, longest[key])
			}
			seen, next := strings.Count(list, " "), unseen[key]
			if seen > 0 {
				g.add(writers[key][seen-1], n, "is seen in "+key+" by")
			}
			if seen < len(writers[key]) {
				next = append(slices.Clip(next), writers[key][seen])
			}
			for _, writer := range next {
				g.add(n, writer, "misses in "+key)
			}
		}
		// Moments have negative numbers.
		if g.add(-t.began, n, "is when began"); t.reads != nil {
			g.add(n, -t.ended, "ended at")
		}
	}
	for moment := 1; moment < h.clock; moment++ {
		g.add(-moment, -moment-1, "")
	}
	return g.checkAcyclic()
}

func (g graph) checkAcyclic() error {
	const open, closed = 1, 2
	marks := map[int]int{}
	var path []edge
	var visit func(e edge) bool
	visit = func(e edge) (cycle bool) {
		if marks[e.to] == closed {
			return false
		}
		if path = append(path, e); marks[e.to] == open {
			path = path[slices.IndexFunc(path, func(first edge) bool { return first.to == e.to }):]
			return true
		}
		if marks[e.to] = open; slices.ContainsFunc(g[e.to], visit) {
			return true
		}
		marks[e.to], path = closed, path[:len(path)-1]
		return false
	}
	for _, node := range slices.Sorted(maps.Keys(g)) {
		if visit(edge{to: node}) {
			return fmt.Errorf("no order explains this: %s", describe(path))
		}
	}
	return nil
}

// describe leaves out the moments.
func describe(cycle []edge) string {
	var steps []string
	for i, e := range cycle {
		switch {
		case e.to < 0:
		case i == 0:
			steps = append(steps, strconv.Itoa(e.to))
		case cycle[i-1].to < 0:
			steps = append(steps, fmt.Sprint("ended before the start of ", e.to))
		default:
			steps = append(steps, fmt.Sprint(e.why, " ", e.to))
		}
	}
	return strings.Join(steps, ", which ")
}
