package runq

import (
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
)

func TestFIFOAgreesWithASliceAndReusesItsArray(t *testing.T) {
	const longest = 100
	random := rand.New(rand.NewPCG(1, 2))
	var f FIFO[int]
	var want []int
	for i := 1; i < 50_000; i++ {
		switch choice := random.IntN(20); {
		case len(want) == 0 || choice < 14 && len(want) < longest:
			f.Shrink()
			f.Push(i)
			want = append(want, i)
		case choice == 19:
			n := random.IntN(min(len(want), 15) + 1)
			f.Drop(n)
			want = want[n:]
		default:
			front := *f.Front()
			if got := f.Pop(); front != want[0] || got != want[0] {
				t.Fatalf("saw %d and popped %d, want %d", front, got, want[0])
			}
			want = want[1:]
		}
		if f.Len() != len(want) || !slices.Equal(f.All(), want) {
			t.Fatalf("the queue holds %v, want %v", f.All(), want)
		}
		array := f.items[:cap(f.items)]
		if kept := slices.DeleteFunc(slices.Clone(array), func(v int) bool { return v == 0 }); len(kept) != len(want) || len(array) > 5*longest {
			t.Fatalf("an array of %d keeps %d items alive, for a queue of %d", len(array), len(kept), len(want))
		}
	}
}

// One notification wakes one goroutine, so each must recruit the next before it blocks.
func TestRecruitingPutsAWholePoolToWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pool = 4
		q, started := New[int](), make(chan int, pool)
		var wg sync.WaitGroup
		for range pool {
			wg.Go(func() {
				<-q.Signal
				item, _ := q.Pop()
				q.Recruit()
				started <- item
			})
		}
		q.Push(1, 2, 3, 4)
		wg.Wait()
		if got := <-started + <-started + <-started + <-started; got != 10 {
			t.Errorf("the items add up to %d, want 10", got)
		}
		if _, ok := q.Pop(); ok || len(q.Signal) > 0 {
			t.Error("an empty queue gave an item, or rang")
		}
	})
}
