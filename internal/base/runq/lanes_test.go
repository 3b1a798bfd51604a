package runq

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestAFullLaneDoesNotStarveAnother(t *testing.T) {
	q := NewLanes[int](3)
	var want []int
	for i := 1; i <= 3*itemsPerVisit; i++ {
		q.Push(0, i)
		want = append(want, i)
	}
	q.Push(2, -1, -2)
	want = slices.Insert(want, itemsPerVisit, -1, -2)
	taker := q.Taker(3)
	for _, w := range want {
		wantNext := w + 1
		switch w {
		case -1:
			wantNext = -2
		case -2, 3 * itemsPerVisit:
			wantNext = 0
		}
		if item, next, ok := taker.Pop(); !ok || item != w || next != wantNext {
			t.Fatalf("Pop gives %d, %d, %t; want %d, %d", item, next, ok, w, wantNext)
		}
	}
	if item, _, ok := taker.Pop(); ok {
		t.Errorf("an empty queue gives %d", item)
	}
}

func TestRecruitNotifiesOnlyWhileItemsWait(t *testing.T) {
	q := NewLanes[int](2)
	q.Push(1, 1, 2)
	<-q.Signal
	for _, want := range []bool{true, false} {
		q.Taker(0).Pop()
		q.Recruit()
		notified := false
		select {
		case <-q.Signal:
			notified = true
		default:
		}
		if notified != want {
			t.Errorf("notified is %t, want %t", notified, want)
		}
	}
}

func TestTakersThatSleepOnTheSignalTakeEveryItemOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lanes, each = 4, 2000
		q, taken, stop := NewLanes[int](lanes), make([]atomic.Int32, lanes*each), make(chan struct{})
		var wg sync.WaitGroup
		for n := range lanes {
			wg.Go(func() {
				for i := range each {
					q.Push(n, n*each+i)
				}
			})
			wg.Go(func() {
				for taker := q.Taker(n); ; {
					if item, _, ok := taker.Pop(); ok {
						taken[item].Add(1)
						continue
					}
					select {
					case <-q.Signal:
					case <-stop:
						return
					}
				}
			})
		}
		synctest.Wait()
		close(stop)
		wg.Wait()
		for item := range taken {
			if n := taken[item].Load(); n != 1 {
				t.Fatalf("item %d was taken %d times", item, n)
			}
		}
	})
}
