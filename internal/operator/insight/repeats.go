package insight

import "slices"

// foldRepeats shortens the spans of a request that was tried many times. Of the siblings that
// are the same stage, or the same failed request, it keeps the last and makes one span of the rest.
func foldRepeats(siblings []Span) []Span {
	type kind struct {
		name, host, peer string
		shard            uint64
	}
	repeats := map[kind][]Span{}
	var kept []Span
	for _, s := range siblings {
		if k := (kind{s.Name, s.Host, s.Peer, s.Shard}); isStage(&s) || s.Error != "" {
			repeats[k] = append(repeats[k], s)
		} else {
			kept = append(kept, s)
		}
	}
	for _, like := range repeats {
		slices.SortStableFunc(like, func(a, b Span) int { return a.Start.Compare(b.Start) })
		earlier := like[:len(like)-1]
		if kept = append(kept, like[len(earlier)]); len(earlier) == 0 {
			continue
		}
		first := earlier[0]
		end := slices.MaxFunc(earlier, func(a, b Span) int { return a.end().Compare(b.end()) })
		kept = append(kept, Span{
			ID: first.ID + "+", Parent: first.Parent, Name: first.Name, Host: first.Host, Peer: first.Peer, Shard: first.Shard, Error: first.Error,
			Start: first.Start, Duration: end.end().Sub(first.Start), Repeats: len(earlier),
		})
	}
	return kept
}

func isStage(s *Span) bool { return replicates(s) || slices.Contains(stageOrder, s.Name) }
