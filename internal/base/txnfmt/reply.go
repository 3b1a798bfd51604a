package txnfmt

// A Status is a shard's answer to a request.
type Status uint8

// The statuses. To a request for a vote, OK is yes and all but Invalid are no.
const (
	// Invalid answers a request that makes no sense, and says nothing of the vote.
	Invalid Status = iota
	OK
	// None means that the shard has no record that the request applies to.
	None
	// Committed answers an Inquire.
	Committed
	// Refused means that the state machine refused a part.
	Refused
	// Queued means that another transaction has a lock, or an earlier place in its queue. This one
	// has a place, and the reply to some later request will name it when its turn has come.
	Queued
	// Blocked means that it must wait without a place: there is no room, or the holder's outcome is overdue.
	Blocked
	// TooOld refuses an attempt whose time is not above the reply's Number.
	TooOld
	// WrongRange means that the shard does not own the keys.
	WrongRange
	// Repeated means that the caller's request has ended before, with the reply's Results.
	Repeated
	// Expired means that the shard may have forgotten the caller's request. Number is its index.
	Expired
	// TooLarge means that the results or the changes pass their limit.
	TooLarge
	// Overlap means that two parts of the transaction need the same lock.
	Overlap
)

// A Result is what the state machine answered to one part.
type Result struct {
	Index   int
	Refused bool
	Data    []byte
}

// A Reply answers a [Request].
type Reply struct {
	Status Status
	// Number is as the status says.
	Number  uint64
	Results []Result
	// Next are the transactions whose turn the request has brought. Its sender tells their hosts.
	Next []Waiter
	// Parts, and from the home Keys, describe the vote that an Inquire found.
	Parts int
	Keys  []string
}

// A Waiter is a transaction that has a place in a queue, and the host that runs it.
type Waiter struct {
	ID
	Host uint64
}

// AppendWaiters appends a list.
func AppendWaiters(b []byte, waiters []Waiter) []byte {
	b = AppendNumbers(b, uint64(len(waiters)))
	for _, w := range waiters {
		b = AppendNumbers(b, w.Born, w.Nonce, w.Host)
	}
	return b
}

// Waiters reads a list.
func (r *Reader) Waiters() (waiters []Waiter) {
	for range r.Count() {
		waiters = append(waiters, Waiter{ID{r.Uint(), r.Uint()}, r.Uint()})
	}
	return waiters
}

// AppendResults appends a list.
func AppendResults(b []byte, results []Result) []byte {
	b = AppendNumbers(b, uint64(len(results)))
	for _, r := range results {
		b = AppendBytes(AppendNumbers(b, uint64(r.Index), Flag(r.Refused)), r.Data)
	}
	return b
}

// SizeOf returns the most bytes that some results take.
func SizeOf(results []Result) (bytes int) {
	for _, r := range results {
		bytes += 8 + len(r.Data)
	}
	return bytes
}

// Kept returns the results if they are small enough to keep for a retry, and otherwise nil.
func Kept(results []Result) []Result {
	if SizeOf(results) > MaxKeptBytes {
		return nil
	}
	return results
}

// Results reads a list.
func (r *Reader) Results() []Result {
	n := r.Count()
	if n == 0 {
		return nil
	}
	results := make([]Result, n)
	for i := range results {
		results[i] = Result{r.Int(), r.Flag(), r.Bytes()}
	}
	return results
}

// Append appends the reply.
func (p *Reply) Append(b []byte) []byte {
	b = AppendNumbers(b, uint64(p.Status), p.Number, uint64(p.Parts))
	return AppendWaiters(AppendStrings(AppendResults(b, p.Results), p.Keys), p.Next)
}

// Reply reads a reply.
func (r *Reader) Reply() Reply {
	return Reply{Status: Status(r.Uint()), Number: r.Uint(), Parts: r.Int(), Results: r.Results(), Keys: r.Strings(), Next: r.Waiters()}
}

// A State is how far a transaction has come at one shard.
type State uint8

// The states.
const (
	// Waiting has a place in the queue for its locks.
	Waiting State = iota + 1
	// Held has its locks, and has not voted.
	Held
	// Prepared has its locks, and has voted yes.
	Prepared
	// Done has committed, and has no locks.
	Done
)

// A Summary describes a shard's record of a transaction.
type Summary struct {
	Attempt
	State State
	// Number is that of the command that last changed it.
	Number uint64
	// The shard has Parts of the Total.
	Parts, Total int
	// First and Last are the keys of its parts here, and Locks the first few of what it has locked.
	First, Last, Home string
	Locks             []string
}

// A Listing answers List and Votes.
type Listing struct {
	// Start and End are the shard's keys.
	Start, End string
	// Newest is the highest number of any record.
	Newest uint64
	// Records are in the order of their numbers. More reports that some were left out.
	Records []Summary
	More    bool
}

// Encode returns the answer to a query.
func (l *Listing) Encode() []byte {
	b := AppendNumbers(AppendBytes(AppendBytes(Begin(64), l.Start), l.End), l.Newest, Flag(l.More), uint64(len(l.Records)))
	for _, s := range l.Records {
		b = AppendNumbers(s.Append(b), uint64(s.State), s.Number, uint64(s.Parts), uint64(s.Total))
		b = AppendStrings(AppendBytes(AppendBytes(AppendBytes(b, s.First), s.Last), s.Home), s.Locks)
	}
	return b
}

// DecodeListing is the reverse of Encode.
func DecodeListing(data []byte) (Listing, error) {
	r := NewReader(data)
	l := Listing{Start: r.Text(), End: r.Text(), Newest: r.Uint(), More: r.Flag()}
	for range r.Count() {
		l.Records = append(l.Records, Summary{
			Attempt: r.Attempt(), State: State(r.Uint()), Number: r.Uint(), Parts: r.Int(), Total: r.Int(),
			First: r.Text(), Last: r.Text(), Home: r.Text(), Locks: r.Strings(),
		})
	}
	return l, r.Err()
}
