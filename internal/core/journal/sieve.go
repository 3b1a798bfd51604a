package journal

import (
	"math/bits"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	// sieveFree is how many records a sieve takes as they come.
	sieveFree = 16
	// Past those it takes one for each doubling of duration and each group of shards.
	sieveClasses, sieveGroups = 12, 8
)

// A sieve bounds the records of a short time. When everything is slow it keeps a few that
// are typical, and still takes one that is much slower than those.
type sieve struct {
	taken int32
	// latest is one more than the number of the last record taken of each sort.
	latest [sieveClasses][sieveGroups]int32
}

// like returns the number of the record that stands for a new one, counting from zero. If
// there is none, the new one gets the next number.
func (s *sieve) like(id shard.ID, d time.Duration) (number int, found bool) {
	class := min(bits.Len64(uint64(d)>>24), sieveClasses-1)
	latest := &s.latest[class][id%sieveGroups]
	if *latest != 0 && s.taken >= sieveFree {
		return int(*latest - 1), true
	}
	s.taken++
	*latest = s.taken
	return 0, false
}

// SlowRequests gathers the slow requests of a short time. Each is counted, and a bounded
// number are kept.
type SlowRequests struct {
	List []Request
	// Waits for locks have another cause than the requests beside them.
	requests, locks sieve
	positions       [2][]int
}

// Add takes a record, or adds its count to a like one.
func (s *SlowRequests) Add(r Request) {
	sieve, positions := &s.requests, &s.positions[0]
	if r.Lock {
		sieve, positions = &s.locks, &s.positions[1]
	}
	if n, found := sieve.like(r.Shard, r.Duration()); found {
		s.List[(*positions)[n]].Count += r.Count
		return
	}
	*positions, s.List = append(*positions, len(s.List)), append(s.List, r)
}

// Reset forgets the requests, and keeps the memory.
func (s *SlowRequests) Reset() {
	*s = SlowRequests{List: s.List[:0], positions: [2][]int{s.positions[0][:0], s.positions[1][:0]}}
}

// A Batch is what one worker has seen since it last gave it to the [Journal]. It needs no lock.
type Batch struct {
	Latency  Histogram
	Requests SlowRequests
	Served   Load
	// Busiest served the most requests, and Heaviest the most bytes.
	Busiest, Heaviest Load
	Elections, Moves  int64

	slowlyServed []Served
	servedSieve  sieve
	won          []Election
}

// AddServed takes a record, unless the batch has enough like it.
func (b *Batch) AddServed(s Served) {
	if _, found := b.servedSieve.like(s.Shard, s.Duration()); !found {
		b.slowlyServed = append(b.slowlyServed, s)
	}
}

// AddElection counts an election, and keeps the first few.
func (b *Batch) AddElection(e Election) {
	if b.Elections++; len(b.won) < sieveFree {
		b.won = append(b.won, e)
	}
}

// AddLoad takes all that one shard has served.
func (b *Batch) AddLoad(l Load) {
	b.Served.Requests += l.Requests
	b.Served.Bytes += l.Bytes
	if l.Requests > b.Busiest.Requests {
		b.Busiest = l
	}
	if l.Bytes > b.Heaviest.Bytes {
		b.Heaviest = l
	}
}

func (b *Batch) empty() bool {
	return b.Served.Requests+b.Elections+b.Moves == 0 && len(b.slowlyServed)+len(b.Requests.List) == 0 && b.Latency == Histogram{}
}

func (b *Batch) reset() {
	b.Requests.Reset()
	*b = Batch{Requests: b.Requests, slowlyServed: b.slowlyServed[:0], won: b.won[:0]}
}
