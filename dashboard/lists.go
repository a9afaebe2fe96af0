package dashboard

import (
	"cmp"
	"net/http"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// section places a page among those of one consumer.
type section struct{ Consumer, View string }

// Views lists the states that have a page.
func (section) Views() []string { return []string{"waiting", "running", "retrying", "blocked"} }

type deliveriesPage struct {
	Section    section
	Deliveries []store.OpenDelivery
	Pager      pager
}

func (v *visit) deliveries() error {
	consumer, view := v.query.Get("consumer"), cmp.Or(v.query.Get("state"), "waiting")
	state, err := human.ParseState(view)
	if err != nil {
		return refuse(http.StatusBadRequest, "There is no such list: %v.", err)
	}
	total := v.figure(consumer, true, func(c store.ConsumerStatus) int64 { return human.InState(c, state) })
	open, next, err := v.client.Deliveries(v.r.Context(), admin.DeliveryFilter{Consumer: consumer, State: state}, admin.Page{Cursor: v.query.Get("cursor")})
	err = cmp.Or(err, v.redactDeliveries(open))
	page := deliveriesPage{section{consumer, view}, open, v.pager(next).counted(total())}
	return render(v, "deliveries", frame[deliveriesPage]{Title: consumer, Tab: "consumers", Body: page}, err)
}

type tenantsPage struct {
	Section section
	Tenants []store.TenantBacklog
}

func (v *visit) tenants() error {
	consumer := v.query.Get("consumer")
	tenants, err := v.client.Tenants(v.r.Context(), consumer, 0)
	return render(v, "tenants", frame[tenantsPage]{Title: consumer, Tab: "consumers", Body: tenantsPage{section{consumer, "tenants"}, tenants}}, err)
}

type schedulesPage struct {
	Type      string
	Schedules []store.Schedule
	Pager     pager
}

func (v *visit) schedules() error {
	ctx, msgType := v.r.Context(), v.query.Get("type")
	total := beside(func() (store.Count, error) { return v.client.CountSchedules(ctx, msgType) })
	schedules, next, err := v.client.Schedules(ctx, msgType, admin.Page{Cursor: v.query.Get("cursor")})
	for i := 0; i < len(schedules) && err == nil; i++ {
		err = v.redactRow(schedules[i].ID, &schedules[i].Key)
	}
	page := schedulesPage{Type: msgType, Schedules: schedules, Pager: v.pager(next).counted(total())}
	return render(v, "schedules", frame[schedulesPage]{Title: "Schedules", Tab: "schedules", Body: page}, err)
}

func (v *visit) periodic() error {
	list, err := v.client.Periodics(v.r.Context())
	return render(v, "periodic", frame[[]admin.Periodic]{Title: "Periodic messages", Tab: "schedules", Body: list}, err)
}

func (v *visit) processes() error {
	list, err := v.client.Processes(v.r.Context())
	return render(v, "processes", frame[[]store.Process]{Title: "Processes", Tab: "processes", Body: list}, err)
}
